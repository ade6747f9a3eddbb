package sidecar

import (
	"context"
	"runtime/debug"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/standby"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// join prepares the election. A process that is no candidate only watches it.
func (co *coordinator) join(identity string, candidate bool, registry prometheus.Registerer) {
	namespace := co.config.leaseNamespace()
	o := lease.ElectionOptions{
		Leases:     co.clients.leases.CoordinationV1().Leases(namespace),
		Watch:      co.clients.watch.CoordinationV1().Leases(namespace),
		Clock:      &co.clients.Clock,
		ListSpread: co.listSpread,
		Driver:     co.driver,
		Identity:   identity,
		Interval:   co.config.HeartbeatInterval,
		Report:     model.Report{State: model.Ready, Grace: co.config.RescueGrace, Moves: co.grant.Allows(rbac.Move)},
	}
	if candidate {
		o.Work = co.serve
	}
	if co.node == "" {
		// A sidecar's problems are in its heartbeat.
		o.Report.Problems = co.grant.Lacking()
		o.Report.RecoveryOff = co.grant.Lack(rbac.Recover)
	}
	co.election = lease.NewElection(o)
	metrics.Election{Leading: co.election.Leading, StandingBy: co.election.StandingBy, Held: co.election.Held}.Register(registry)
}

// serve runs one term. It returns early, with the reason, if the process is unfit for the role.
func (co *coordinator) serve(ctx context.Context, promoted <-chan struct{}) (unfit error) {
	defer debug.FreeOSMemory() // A sidecar goes back to costing what its own node does.
	// Nearly all of the heap is the view, which is never garbage. Headroom to double it would go to waste.
	usualPercent := debug.SetGCPercent(50)
	defer debug.SetGCPercent(usualPercent)
	defer co.metrics.EndTerm()
	ctx, stop := context.WithCancel(klog.NewContext(ctx, klog.FromContext(ctx).WithName("coordinator")))
	defer stop()
	t := co.newTerm(ctx, promoted)
	defer t.recorder.Close()
	defer co.view.Store(nil)

	caches := t.view.Caches()
	if t.idle != nil {
		caches = append(caches, t.idle.All, t.idle.Budgets)
	}
	work := func(ctx context.Context) { follow(ctx, caches, t.runFromStandby, t.runOncePromoted) }
	watchFitness := func(ctx context.Context) {
		defer stop()
		unfit = standby.AwaitUnfit(ctx, caches, co.election.Duration(), t.replaceable)
	}
	loop.All(ctx, work, watchFitness)
	if unfit != nil {
		co.events.Warn(co.self, names.CoordinatorResigned,
			"%s gives up coordinating for driver %s, as it %v. Another process takes over if there is one.",
			co.election.Identity, co.driver, unfit)
	}
	return unfit
}
