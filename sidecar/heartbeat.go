package sidecar

import (
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/access"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// report is what the heartbeat tells the coordinator.
func (n *node) report() model.Report {
	r := model.Report{
		State:             model.Ready,
		Segment:           n.driver.Segment,
		Space:             n.room.Spaces(),
		Volumes:           n.local.Volumes.Len(),
		Resizes:           n.grant.Allows(access.Resize),
		PublishesCapacity: n.room.publisher != nil,
		Unrouted:          !n.routed(),
		OpenRecords:       len(n.journal.Unfinished()),
		Problems:          n.problems,
		Failures:          n.local.Backoff.Causes(),
		Grace:             n.config.RescueGrace,
	}
	if !n.driver.Up() {
		r.State = model.DriverAway
	} else if !n.local.Serving() {
		r.State = model.Failing
	}
	if n.auditor != nil {
		r.Audit = n.auditor.Result()
	}
	for _, e := range n.journal.Entries() {
		if e.Source != nil && !slices.Contains(r.Sources, *e.Source) {
			r.Sources = append(r.Sources, *e.Source)
		}
		if e.State == journal.Copy && e.Deletable() {
			r.DeletableCopies = append(r.DeletableCopies, e.Name())
		}
	}
	return r
}

func (n *node) reportChanged() {
	if n.heartbeat != nil {
		n.heartbeat.Changed()
	}
}

func (n *node) addHeartbeat() {
	if !n.grant.Allows(access.Heartbeat) {
		return
	}
	n.heartbeat = lease.NewHeartbeat(lease.HeartbeatOptions{
		Leases: n.clients.vital.CoordinationV1().Leases(n.config.leaseNamespace()),
		Driver: n.driver.Name, Interval: n.config.HeartbeatInterval, Node: n.local.Node, Report: n.report,
		Leading: func() bool { return n.coordinator != nil && n.coordinator.vouchesForItself() },
	})
	// What the coordinator acts on is sent at once; the rest waits for the next beat.
	n.local.OnNodeChange(n.reportChanged)
	n.driver.OnChange(n.reportChanged)
	n.local.Backoff.OnChange(n.reportChanged)
	n.room.OnReading(func(_ string, urgent bool) {
		if urgent {
			n.reportChanged()
		}
	})
	n.journal.OnChange(func(r journal.Record) {
		if r.Source != nil || r.State == journal.Copy {
			n.reportChanged()
		}
	})
	n.add("heartbeat", n.heartbeat.Run)
}
