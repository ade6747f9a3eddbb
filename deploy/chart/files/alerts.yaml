# A job is taken to hold one driver's sidecars and coordinators.
groups:
  - name: csi-node-provisioner
    interval: 15s
    rules:
      - alert: CSINodeProvisionerNoCoordinator
        expr: max by (job) (csi_node_provisioner_coordinator_present) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no coordinator, so new claims do not reach their nodes."
          description: Check the coordinator's pods and their logs.
          runbook: docs/troubleshooting.md#nocoordinator
      - alert: CSINodeProvisionerPodsDown
        expr: max by (job) (csi_node_provisioner_pods_down) > 0 # The gauge has waited already.
        labels: {severity: critical}
        annotations:
          summary: "Pods that the volumes of {{ $labels.job }} keep from starting: {{ $value }}."
          description: Run csi-node-provisioner status for the causes and the next steps.
          runbook: docs/troubleshooting.md#podsdown
      - alert: CSINodeProvisionerStuckClaims
        expr: max by (job) (csi_node_provisioner_stuck_claims) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Claims of {{ $labels.job }} whose resize or move needs a person: {{ $value }}."
          description: Run csi-node-provisioner status for the causes and the next steps.
          runbook: docs/troubleshooting.md#stuckclaims
      - alert: CSINodeProvisionerDriverDown
        expr: csi_node_provisioner_driver_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The driver beside {{ $labels.instance }} does not answer."
          description: The node gets no new volumes. Check the driver's container.
          runbook: docs/troubleshooting.md#nodeunserved
      - alert: CSINodeProvisionerNodeFailing
        expr: avg_over_time(csi_node_provisioner_backing_off[30m]) > 0.25
        labels: {severity: warning}
        annotations:
          summary: "The creates of the driver beside {{ $labels.instance }} keep failing."
          description: The node takes no new claims meanwhile. Its NodeFailing event has the driver's answer.
          runbook: docs/troubleshooting.md#nodefailing
      - alert: CSINodeProvisionerClaimsWaiting
        expr: max by (job) (csi_node_provisioner_waiting_claims) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Claims waiting for a volume from {{ $labels.job }}: {{ $value }}."
          description: Run csi-node-provisioner status to list them, and explain pvc/NAME for the cause.
          runbook: docs/troubleshooting.md#stillpending
      - alert: CSINodeProvisionerFrequentRescues
        expr: sum by (job, reason) (increase(csi_node_provisioner_rescues_total[30m])) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Claims of {{ $labels.job }} keep going to nodes that cannot serve them ({{ $labels.reason }})."
          description: Run csi-node-provisioner status, and check that each class is guarded by the ready label.
          runbook: docs/troubleshooting.md#frequentrescues
      - alert: CSINodeProvisionerCreateUnsettled
        expr: csi_node_provisioner_journal_open_records > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had an unfinished create for an hour."
          description: It may hold space. The sidecar's log has the driver's answers.
          runbook: docs/troubleshooting.md#createunsettled
      - alert: CSINodeProvisionerJournalVolatile
        expr: csi_node_provisioner_journal_durable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps its journal in memory or has had it wiped, so a crash can leak a volume."
          description: Point --state-dir at a writable directory on the node, which no preStop hook or cleaner removes.
          runbook: docs/troubleshooting.md#journal
      - alert: CSINodeProvisionerJournalDamaged
        expr: csi_node_provisioner_journal_unusable_records > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has journal records that it cannot read."
          description: Their volumes may have no PV. The Node's events name the files.
          runbook: docs/troubleshooting.md#journal
      - alert: CSINodeProvisionerOrphanedVolumes
        expr: max by (job, node) (csi_node_provisioner_orphaned_volumes) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Volumes with no PV on node {{ $labels.node }}: {{ $value }}."
          description: They may be retained data, and are never deleted for you. Run csi-node-provisioner status.
          runbook: docs/troubleshooting.md#orphanedvolumes
      - alert: CSINodeProvisionerMissingVolumes
        expr: max by (job, node) (csi_node_provisioner_missing_volumes) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "PVs whose volume is gone from node {{ $labels.node }}: {{ $value }}."
          description: Check the node's disks. Run csi-node-provisioner status to list the PVs.
          runbook: docs/troubleshooting.md#volumemissing
      - alert: CSINodeProvisionerLostNodes
        expr: max by (job) (csi_node_provisioner_lost_nodes) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Deleted nodes that still have PVs of {{ $labels.job }}: {{ $value }}."
          description: Their pods cannot run. Bring the nodes back, or delete the claims and PVs.
          runbook: docs/troubleshooting.md#nodelost
      - alert: CSINodeProvisionerLostNodeBrake
        expr: max by (job) (csi_node_provisioner_lost_node_brake) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "So many nodes of {{ $labels.job }} are lost that recovery has stopped."
          description: If they are gone for good, raise --lost-node-max-percent.
          runbook: docs/troubleshooting.md#lostnodebrake
      - alert: CSINodeProvisionerMoveStalled
        expr: max by (job) (csi_node_provisioner_stalled_moves) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Moves of {{ $labels.job }} that make no progress: {{ $value }}."
          description: A pod may be down meanwhile. Run csi-node-provisioner status to see what each waits for.
          runbook: docs/troubleshooting.md#movestalled
      - alert: CSINodeProvisionerDrainHeld
        expr: max by (job, node) (csi_node_provisioner_held_drains) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The drain of node {{ $labels.node }} waits for its data."
          description: "Clouds overrule a hold after a time. For the volumes and the ways out, run csi-node-provisioner explain node/{{ $labels.node }}."
          runbook: docs/troubleshooting.md#drainheld
      - alert: CSINodeProvisionerNodeNotHeld
        expr: max by (job, node) (csi_node_provisioner_unheld_nodes) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A drain of node {{ $labels.node }} would not wait for its data."
          description: It has no running blocker. Run csi-node-provisioner status, and see the Node's events.
          runbook: docs/troubleshooting.md#nodenotheld
