package sidecar

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// coordinatorExtras are what a coordinator can do without.
func coordinatorExtras(c Config) []*rbac.Feature {
	extras := []*rbac.Feature{rbac.PatchClaims, rbac.LabelNodes, rbac.WithdrawCapacity, rbac.SeePods, rbac.RouteSnapshots, rbac.Recover}
	if c.MoverImage != "" {
		extras = append(extras, rbac.Move)
	}
	return extras
}

// RunCoordinator stands for election as the coordinator of c.Driver, on its own,
// until ctx ends. Any number may run. It returns once everything has stopped.
func RunCoordinator(ctx context.Context, c Config) error {
	if err := c.validateCoordinator(); err != nil {
		return err
	}
	clients, err := newClients(c)
	if err != nil {
		return err
	}
	host, err := os.Hostname()
	if err != nil {
		return fmt.Errorf("find the host name: %w", err)
	}
	return serving(ctx, c, func(server *server) error {
		recorder := events.NewRecorder(ctx, clients.coordinator.CoreV1(), c.Driver+"_coordinator", "")
		defer recorder.Close()
		self := &corev1.ObjectReference{APIVersion: "coordination.k8s.io/v1", Kind: "Lease", Namespace: c.leaseNamespace(), Name: names.CoordinatorLease(c.Driver)}
		identity, reviewer := fmt.Sprintf("%s_%s", host, uuid.NewUUID()), clients.reviewer(c, rbac.Coordinate, coordinatorExtras(c)...)
		for ctx.Err() == nil {
			server.waitingFor("the API server, and permission to coordinate")
			grant, err := reviewer.Await(ctx, warnOfRevocation(recorder, self))
			if err != nil {
				return unlessStopped(ctx, err)
			}
			registry := prometheus.NewRegistry()
			co := &coordinator{config: c, clients: clients, driver: c.Driver, grant: grant, metrics: metrics.NewCluster(registry), events: recorder, self: self}
			co.join(identity, true, registry)
			server.show(func() string { return "" }, registry)
			granted, stop := context.WithCancel(ctx)
			loop.All(granted, co.election.Run, func(ctx context.Context) {
				defer stop()
				reviewer.AwaitChange(ctx, grant)
			})
		}
		return nil
	})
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
}

// vouchesForItself reports whether the coordinator's Lease can stand in for its
// node's heartbeat. That must exist, or the node would pass for someone else's.
func (co *coordinator) vouchesForItself() bool {
	v := co.view.Load()
	return v != nil && co.election.Leading() && v.Heartbeat(co.node) != nil
}

// listSpread gives each node's lists their own moment. The API server looks at every claim and PV for each.
func (co *coordinator) listSpread() time.Duration {
	const perNode, perVolume, longest = 25 * time.Millisecond, time.Microsecond, 2 * time.Minute
	v := co.view.Load()
	if v == nil {
		return co.election.Spread()
	}
	return min(time.Duration(v.Heartbeats.Len())*(perNode+time.Duration(v.Volumes.Len())*perVolume), longest)
}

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
		o.Report.Problems, o.Report.RecoveryOff = co.grant.Lacking(), co.grant.Lack(rbac.Recover) // A sidecar's are in its heartbeat.
	}
	co.election = lease.NewElection(o)
	metrics.Election{Leading: co.election.Leading, StandingBy: co.election.StandingBy, Held: co.election.Held}.Register(registry)
}

// follow runs the caches and, once they are full, the parts. The caches go on
// until the parts have drained their work.
func follow(ctx context.Context, caches cache.Set, parts ...func(context.Context)) {
	watching, stop := context.WithCancel(context.WithoutCancel(ctx))
	loop.All(watching, caches.Run, func(context.Context) {
		defer stop()
		caches.WaitSynced(ctx)
		loop.All(ctx, parts...) // If ctx has ended, this only shuts their queues down.
	})
}

// unlessStopped drops an error that only says that the process was asked to stop.
func unlessStopped(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil
	}
	return err
}
