package sidecar

import (
	"context"
	"fmt"
	"slices"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// report is what the heartbeat tells the coordinator.
func (n *node) report() model.Report {
	r := model.Report{
		State:             model.Ready,
		Segment:           n.driver.Segment,
		Space:             n.capacity.Spaces(),
		Volumes:           n.local.Volumes.Len(),
		Serves:            n.serves,
		PublishesCapacity: n.capacity.Publisher != nil,
		Stages:            n.driver.Can.Stage,
		Unrouted:          !n.routed,
		OpenRecords:       len(n.journal.Unfinished()),
		Problems:          n.problems,
		RecoveryOff:       n.grant.Lack(rbac.Recover),
		Failures:          n.local.Backoff.Causes(),
		AuditOff:          n.auditOff(),
		Grace:             n.config.RescueGrace,
	}
	if !n.driver.Up() {
		r.State = model.DriverAway
	} else if !n.local.Serving() {
		r.State = model.Failing
	}
	if err := n.caches.Trouble(n.config.RescueGrace); err != nil {
		r.Problems = append(slices.Clip(r.Problems), "it "+err.Error())
	}
	if n.auditor != nil {
		r.Audit = n.auditor.Result()
	}
	n.inventory.Report(&r)
	for _, e := range n.journal.Entries() {
		if e.Source != nil && !slices.Contains(r.Sources, *e.Source) {
			r.Sources = append(r.Sources, *e.Source)
		}
	}
	return r
}

// lastReport returns the node's heartbeat from before this start, or nil.
func (n *node) lastReport(ctx context.Context) (last *model.Report, err error) {
	if !n.grant.Allows(rbac.Heartbeat) {
		return nil, nil
	}
	err = loop.Persist(ctx, "Cannot read the node's last heartbeat", func() (err error) {
		last, err = lease.LastReport(ctx, n.clients.leases.CoordinationV1().Leases(n.config.leaseNamespace()), n.driver.Name, n.config.NodeName)
		return err
	})
	return last, err
}

// otherReports reads every heartbeat of the driver, and keeps what they say of deleted copies.
func (n *node) otherReports(ctx context.Context) (reports []model.Report, err error) {
	ofDriver := cache.Selector{Labels: labels.Set{names.DriverLabel: n.driver.Name}.String()}
	all := cache.New(n.clients.api.CoordinationV1().Leases(n.config.leaseNamespace()), ofDriver, func(l *coordinationv1.Lease) *model.Report {
		return &model.Report{DeletedCopies: model.ReportOf(l).DeletedCopies}
	})
	if err := all.Load(ctx); err != nil && !apierrors.IsForbidden(err) {
		return nil, fmt.Errorf("list heartbeats: %w", err)
	}
	for _, r := range all.List() {
		reports = append(reports, *r)
	}
	return reports, nil
}

func (n *node) buildHeartbeat(context.Context) (runner, error) {
	n.heartbeat = lease.NewHeartbeat(lease.HeartbeatOptions{
		Leases: n.clients.leases.CoordinationV1().Leases(n.config.leaseNamespace()),
		Driver: n.driver.Name, Interval: n.config.HeartbeatInterval, Node: n.local.Node, Report: n.report,
		Leading: func() bool { return n.coordinator != nil && n.coordinator.vouchesForItself() },
		Refused: n.warnOfRefusal,
	})
	// What the coordinator acts on is sent at once; the rest waits for the next beat.
	n.local.OnNodeChange(n.reportChanged)
	n.driver.OnChange(n.reportChanged)
	n.local.Backoff.OnChange(n.reportChanged)
	n.capacity.OnMeasured(func(_ string, urgent bool) {
		if urgent {
			n.reportChanged()
		}
	})
	n.journal.OnChange(func(r journal.Record) {
		if r.Source != nil || r.State == journal.Copy {
			n.reportChanged()
		}
	})
	return n.heartbeat.Run, nil
}

func (n *node) warnOfRefusal(err error) {
	n.events.WarnOnce(events.Node(n.config.NodeName), names.HeartbeatRefused, "The API server refuses this node's heartbeat: %v. "+
		"The node goes on serving the claims that select it. Allow the write; it is tried again every %s.", err, n.config.HeartbeatInterval)
}
