package sidecar

import (
	"sync/atomic"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/eviction"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// coordinatorExtras are what a coordinator can do without.
func coordinatorExtras(c Config) []*rbac.Feature {
	extras := []*rbac.Feature{rbac.PatchClaims, rbac.LabelNodes, rbac.WithdrawCapacity, rbac.SeePods, rbac.RouteSnapshots, rbac.Recover}
	if c.MoverImage != "" {
		extras = append(extras, rbac.Move)
	}
	if c.BlockerImage != "" {
		extras = append(extras, rbac.HoldDrains)
	}
	return extras
}

// A coordinator is a process's part in a driver's election, and its work when it wins.
type coordinator struct {
	config  Config
	clients *clients
	driver  string
	// node is empty for a coordinator that runs on its own.
	node     string
	grant    rbac.Grant
	metrics  *metrics.Cluster
	election *lease.Election
	// events outlasts the terms, and speaks of self when the role changes hands.
	events *events.Recorder
	self   events.Subject
	// view is nil outside a term, and until it is full.
	view atomic.Pointer[state.View]
	// judge is likewise. It is nil itself unless the process serves the eviction webhook.
	judge *atomic.Pointer[eviction.Judge]
}

// vouchesForItself reports whether the coordinator's Lease can stand in for its
// node's heartbeat. That must exist, or the node would pass for someone else's.
func (co *coordinator) vouchesForItself() bool {
	v := co.view.Load()
	return v != nil && co.election.Leading() && v.Heartbeat(co.node) != nil
}

// listSpread gives each node's lists their own moment. The API server looks at every claim and PV for each.
func (co *coordinator) listSpread() time.Duration {
	const (
		perNode   = 25 * time.Millisecond
		perVolume = time.Microsecond
		longest   = 2 * time.Minute
	)
	v := co.view.Load()
	if v == nil {
		return co.election.Spread()
	}
	return min(time.Duration(v.Heartbeats.Len())*(perNode+time.Duration(v.Volumes.Len())*perVolume), longest)
}

func (co *coordinator) lastLed(node string) time.Time {
	if node == co.node && co.election.Leading() {
		return time.Now()
	}
	return co.election.LastLed(node)
}

func (co *coordinator) takeOver(idle time.Duration) {
	co.events.Warn(co.self, names.CoordinatorReplaced, "The standby %s takes over from %s, which has left the claims of driver %s to it for %s.",
		co.election.Identity, co.election.Holder(), co.driver, idle.Round(time.Second))
	co.election.TakeOver()
}
