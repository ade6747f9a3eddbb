package sidecar

import (
	"context"
	"sync/atomic"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/capacity"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/inventory"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/standalone"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// A node is the features that run on one driver connection. Those that are off are nil.
type node struct {
	*connection
	local     *state.View
	journal   *journal.Journal
	inventory *inventory.Keeper
	writer    *client.Writer
	capacity  capacity.Advertiser
	serves    model.Operations

	heartbeat   *lease.Heartbeat
	coordinator *coordinator
	auditor     *inventory.Auditor
	standalone  *standalone.Sidecar

	caches  cache.Set
	parts   []func(context.Context)
	running atomic.Bool
	stop    context.CancelCauseFunc
}

func (n *node) add(name string, run func(context.Context)) {
	n.parts = append(n.parts, loop.Named(name, run))
}

func (n *node) unready() string {
	switch {
	case !n.running.Load():
		return "starting or stopping"
	case !n.driver.Up():
		return "the driver does not answer"
	case n.local.Node() == nil:
		return "there is no Node named " + n.config.NodeName
	}
	return ""
}

func (n *node) auditOff() string {
	switch {
	case !n.driver.Can.List:
		return "the driver has no ListVolumes"
	case n.config.AuditInterval == 0:
		return "--audit-interval is 0"
	}
	return ""
}

func (n *node) findingsChanged() {
	n.reportChanged()
	if n.standalone != nil {
		n.standalone.Findings.Kick()
	}
}

func (n *node) reportChanged() {
	if n.heartbeat != nil {
		n.heartbeat.Changed()
	}
}

func (n *node) copiesChanged() {
	n.capacity.Changed()
	n.reportChanged()
}
