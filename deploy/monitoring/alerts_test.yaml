# promtool test rules alerts_test.yaml
# Each test checks that its alert is quiet at first, and then the only one firing.
rule_files: [alerts.yaml]
evaluation_interval: 15s
tests:
  # Only when no process sees one.
  - name: NoCoordinator
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_coordinator_present{job="a", instance="1"}', values: 1x9 0x120}
      - {series: 'csi_node_provisioner_coordinator_present{job="b", instance="1"}', values: 0x130}
      - {series: 'csi_node_provisioner_coordinator_present{job="b", instance="2"}', values: 1x130}
    promql_expr_test:
      - {eval_time: 14m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 16m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerNoCoordinator", job="a", severity="critical"}', value: 1}]
  # The gauge rises at most 70s after a pod has gone down.
  - name: PodsDown
    interval: 15s
    input_series:
      - {series: 'csi_node_provisioner_pods_down{job="a", instance="1"}', values: 0x4 1x60}
      - {series: 'csi_node_provisioner_pods_down{job="b", instance="1"}', values: 0x60}
    promql_expr_test:
      - {eval_time: 1m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 90s
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerPodsDown", job="a", severity="critical"}', value: 1}]
  - name: StuckClaims
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_stuck_claims{job="a", instance="1"}', values: 1x120}
      - {series: 'csi_node_provisioner_stuck_claims{job="b", instance="1"}', values: 1x2 0x120}
    promql_expr_test:
      - {eval_time: 4m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 6m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerStuckClaims", job="a", severity="warning"}', value: 1}]
  # A restart of the driver is not worth an alert.
  - name: DriverDown
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_driver_ready{instance="1"}', values: 0x120}
      - {series: 'csi_node_provisioner_driver_ready{instance="2"}', values: 0x5 1 0x120}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 11m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerDriverDown", instance="1", severity="warning"}', value: 1}]
  # One short backoff is not worth an alert.
  - name: NodeFailing
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_backing_off{instance="1"}', values: 0x30 1x120}
      - {series: 'csi_node_provisioner_backing_off{instance="2"}', values: 0x30 1 0x120}
    promql_expr_test:
      - {eval_time: 35m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 45m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerNodeFailing", instance="1", severity="warning"}', value: 1}]
  # A standby's zero does not hide them, and a handover does not restart the clock.
  - name: ClaimsWaiting
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_waiting_claims{job="a", instance="1"}', values: 2x9 0x120}
      - {series: 'csi_node_provisioner_waiting_claims{job="a", instance="2"}', values: 0x9 2x120}
      - {series: 'csi_node_provisioner_waiting_claims{job="b"}', values: 0x120}
    promql_expr_test:
      - {eval_time: 14m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 16m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerClaimsWaiting", job="a", severity="warning"}', value: 1}]
  # One node's few claims are routine.
  - name: FrequentRescues
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_rescues_total{job="a", reason="NoDriver"}', values: 0+1x120}
      - {series: 'csi_node_provisioner_rescues_total{job="a", reason="NodeGone"}', values: 0x5 3x120}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 20m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerFrequentRescues", job="a", reason="NoDriver", severity="warning"}', value: 1}]
  # Creates that finish are not stuck.
  - name: CreateUnsettled
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_journal_open_records{instance="1"}', values: 1x120}
      - {series: 'csi_node_provisioner_journal_open_records{instance="2"}', values: 1x30 0 1x120}
    promql_expr_test:
      - {eval_time: 59m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 61m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerCreateUnsettled", instance="1", severity="warning"}', value: 1}]
  - name: JournalVolatile
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_journal_durable{instance="1"}', values: 0x120}
      - {series: 'csi_node_provisioner_journal_durable{instance="2"}', values: 1x120}
    promql_expr_test:
      - {eval_time: 4m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 6m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerJournalVolatile", instance="1", severity="warning"}', value: 1}]
  - name: JournalDamaged
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_journal_unusable_records{instance="1"}', values: 1x120}
      - {series: 'csi_node_provisioner_journal_unusable_records{instance="2"}', values: 0x120}
    promql_expr_test:
      - {eval_time: 4m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 6m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerJournalDamaged", instance="1", severity="warning"}', value: 1}]
  - name: OrphanedVolumes
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_orphaned_volumes{node="a"}', values: 1x120}
      - {series: 'csi_node_provisioner_orphaned_volumes{node="b"}', values: 0x120}
    promql_expr_test:
      - {eval_time: 59m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 61m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerOrphanedVolumes", node="a", severity="info"}', value: 1}]
  - name: MissingVolumes
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_missing_volumes{node="a"}', values: 1x120}
      - {series: 'csi_node_provisioner_missing_volumes{node="b"}', values: 0x120}
    promql_expr_test:
      - {eval_time: 4m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 6m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerMissingVolumes", node="a", severity="critical"}', value: 1}]
  # Nodes that are recovered from in time raise nothing.
  - name: LostNodes
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_lost_nodes{job="a"}', values: 1x120}
      - {series: 'csi_node_provisioner_lost_nodes{job="b"}', values: 1x20 0x100}
    promql_expr_test:
      - {eval_time: 59m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 61m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerLostNodes", job="a", severity="warning"}', value: 1}]
  - name: LostNodeBrake
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_lost_node_brake{job="a"}', values: 1x120}
      - {series: 'csi_node_provisioner_lost_node_brake{job="b"}', values: 0x120}
    promql_expr_test:
      - {eval_time: 4m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 6m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerLostNodeBrake", job="a", severity="critical"}', value: 1}]
  # A move that gets going again is not worth an alert.
  - name: MoveStalled
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_stalled_moves{job="a", instance="1"}', values: 1x120}
      - {series: 'csi_node_provisioner_stalled_moves{job="b", instance="1"}', values: 1x5 0x120}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 11m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerMoveStalled", job="a", severity="warning"}', value: 1}]
  # A drain that passes within minutes is not worth an alert.
  - name: DrainHeld
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_held_drains{job="a", instance="1", node="slow"}', values: 1x120}
      - {series: 'csi_node_provisioner_held_drains{job="a", instance="1", node="quick"}', values: 1x2 stale}
    promql_expr_test:
      - {eval_time: 4m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 6m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerDrainHeld", job="a", node="slow", severity="warning"}', value: 1}]
  - name: NodeNotHeld
    interval: 1m
    input_series:
      - {series: 'csi_node_provisioner_unheld_nodes{job="a", instance="1", node="n"}', values: 1x120}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 11m
        expr: sum without (alertstate) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="CSINodeProvisionerNodeNotHeld", job="a", node="n", severity="warning"}', value: 1}]
