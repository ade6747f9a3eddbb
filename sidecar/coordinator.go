package sidecar

import (
	"context"
	"fmt"
	"os"
	"runtime/debug"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/diagnose"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/immediate"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/lostnode"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/rescue"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/route"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// coordinatorExtras are what a coordinator can do without.
var coordinatorExtras = []*rbac.Feature{rbac.PatchClaims, rbac.LabelNodes, rbac.WithdrawCapacity, rbac.SeePods, rbac.Recover}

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
		grant, err := clients.review(ctx, c, rbac.Coordinate, coordinatorExtras...)
		if err != nil {
			return unlessStopped(ctx, err)
		}
		registry := prometheus.NewRegistry()
		co := &coordinator{config: c, clients: clients, driver: c.Driver, grant: grant, metrics: metrics.NewCluster(registry)}
		co.join(fmt.Sprintf("%s_%s", host, uuid.NewUUID()), true, registry)
		server.show(func() string { return "" }, registry)
		co.election.Run(ctx)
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
	// view is nil outside a term.
	view atomic.Pointer[state.View]
}

// vouchesForItself reports whether the coordinator's Lease can stand in for its
// node's heartbeat. That must exist, or the node would pass for someone else's.
func (co *coordinator) vouchesForItself() bool {
	v := co.view.Load()
	return v != nil && co.election.Leading() && v.Heartbeat(co.node) != nil
}

func (co *coordinator) join(identity string, candidate bool, registry prometheus.Registerer) {
	namespace := co.config.leaseNamespace()
	o := lease.ElectionOptions{
		Leases:   co.clients.unthrottled.CoordinationV1().Leases(namespace),
		Watch:    co.clients.watch.CoordinationV1().Leases(namespace),
		Driver:   co.driver,
		Identity: identity,
		Interval: co.config.HeartbeatInterval,
		Report:   model.Report{State: model.Ready, Grace: co.config.RescueGrace},
	}
	if candidate {
		o.Lead = loop.Named("coordinator", co.lead)
	}
	if co.node == "" {
		o.Report.Problems, o.Report.RecoveryOff = co.grant.Lacking(), co.grant.Lack(rbac.Recover) // A sidecar's are in its heartbeat.
	}
	co.election = lease.NewElection(o)
	metrics.Election{Leading: co.election.Leading, Held: co.election.Held}.Register(registry)
}

// lead does the coordinator's work for one term. Each starts from nothing, so
// no silence is ever timed across a gap.
func (co *coordinator) lead(ctx context.Context) {
	defer debug.FreeOSMemory() // A sidecar goes back to costing what its own node does.
	if os.Getenv("GOGC") == "" {
		// Nearly all of the heap is the view, which is never garbage. Headroom to double it would go to waste.
		defer debug.SetGCPercent(debug.SetGCPercent(50))
	}
	defer co.metrics.EndTerm()
	recorder := events.NewRecorder(ctx, co.clients.coordinator.CoreV1(), co.driver+"_coordinator", co.node)
	defer recorder.Close()

	v := state.New(state.Options{
		Client:            co.clients.watch,
		Driver:            co.driver,
		LeaseNamespace:    co.config.leaseNamespace(),
		CapacityNamespace: co.config.capacityNamespace(),
		SeePods:           co.grant.Allows(rbac.SeePods),
		SeeCapacity:       co.grant.Allows(rbac.WithdrawCapacity),
		CoordinatorNode:   co.node,
	})
	co.view.Store(v)
	defer co.view.Store(nil)
	follow(ctx, v.Caches(), co.parts(v, recorder)...)
}

func (co *coordinator) parts(v *state.View, recorder *events.Recorder) []func(context.Context) {
	c, api := co.config, co.clients.coordinator
	writer := client.NewWriter(api.CoreV1(), recorder, co.grant.Allows(rbac.PatchClaims))
	sources := co.clients.sources(api)

	parts := []func(context.Context){
		loop.Named("route", route.New(route.Options{
			View: v, Client: api, Sources: sources, Writer: writer, Events: recorder, Metrics: co.metrics, Grace: c.RescueGrace,
		}).Run),
		loop.Named("rescue", rescue.New(rescue.Options{
			View: v, Client: api, Writer: writer, Events: recorder, Metrics: co.metrics,
			Grace: c.RescueGrace, LabelNodes: co.grant.Allows(rbac.LabelNodes), Leading: co.election.Leading,
		}).Run),
		loop.Named("lostnode", lostnode.New(lostnode.Options{
			View: v, Client: api, Events: recorder, Metrics: co.metrics,
			Grace: c.LostNodeGrace, MaxPercent: c.LostNodeMaxPercent, MayDelete: co.grant.Allows(rbac.Recover), Leading: co.election.Leading,
		}).Run),
		loop.Named("diagnose", diagnose.New(diagnose.Options{View: v, Events: recorder, Metrics: co.metrics, Grace: c.RescueGrace}).Run),
		loop.Named("sources", co.sweeper(v, sources).Run),
	}
	if c.ImmediateBinding {
		parts = append(parts, loop.Named("immediate", immediate.New(immediate.Options{View: v, Sources: sources, Writer: writer, Events: recorder, Grace: c.RescueGrace}).Run))
	}
	return parts
}

func (co *coordinator) sweeper(v *state.View, sources datasource.Client) *datasource.Sweeper {
	sweeper := datasource.NewSweeper(datasource.SweeperOptions{
		Client: sources, Driver: co.driver, InUse: v.SourceInUse, Workers: co.config.CloningProtectionThreads, Interval: co.config.SnapshotOrphanSweepInterval,
	})
	v.Claims.OnChange(sweeper.ClaimChanged)
	v.Heartbeats.OnChange(func(old, _ *model.Heartbeat) {
		if old != nil {
			for _, copied := range old.Sources {
				sweeper.Consider(copied)
			}
		}
	})
	return sweeper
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
