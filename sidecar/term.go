package sidecar

import (
	"context"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/diagnose"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/idle"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/immediate"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/lostnode"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/rescue"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/retain"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/retire"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/route"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/snapshot"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/standby"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A term is one process's time as the standby, as the coordinator, or as one and then the other.
type term struct {
	*coordinator
	view     *state.View
	throttle *standby.Throttle
	recorder *events.Recorder
	writer   *client.Writer
	sources  datasource.Client
	// promoted is closed once the process is the coordinator.
	promoted <-chan struct{}
	// snapshots is nil until the snapshot router is built, and if that is off.
	snapshots retain.Snapshots
	// idle is nil unless drains are held.
	idle *idle.Pods
}

// A controller is one thing that the coordinator does.
type controller struct {
	name string
	// inStandby controllers also run in the standby, behind its throttle.
	inStandby bool
	// build is called once the view is full. It returns no runner for a controller that is off.
	build func(*term) runner
}

// controllers are built in this order, so each can use those above it.
var controllers = []controller{
	{name: "route", build: (*term).buildRouter, inStandby: true},
	{name: "immediate", build: (*term).buildPlacer, inStandby: true},
	{name: "evictions", build: (*term).buildJudge, inStandby: true},
	{name: "volumes", build: (*term).buildVolumeRouter},
	{name: "rescue", build: (*term).buildRescuer},
	{name: "lostnode", build: (*term).buildRecoverer},
	{name: "diagnose", build: (*term).buildDiagnoser},
	{name: "snapshots", build: (*term).buildSnapshotRouter},
	{name: "retain", build: (*term).buildRetainer},
	{name: "move", build: (*term).buildMover},
	{name: "retire", build: (*term).buildRetirer},
	{name: "sources", build: (*term).buildSweeper},
}

func (co *coordinator) newTerm(ctx context.Context, promoted <-chan struct{}) *term {
	api := co.clients.coordinator
	t := &term{coordinator: co, promoted: promoted, sources: co.clients.sources(api)}
	t.recorder = events.NewRecorder(ctx, api.CoreV1(), co.driver+"_coordinator", co.node)
	t.view = state.New(state.Options{
		Client: co.clients.watch, Driver: co.driver, LeaseNamespace: co.config.leaseNamespace(),
		CapacityNamespace: co.config.capacityNamespace(),
		SeePods:           co.grant.Allows(rbac.SeePods), SeeCapacity: co.grant.Allows(rbac.WithdrawCapacity), Moves: co.grant.Allows(rbac.Move),
		LastLed: co.lastLed, Age: co.clients.LeastAge,
	})
	t.throttle = standby.New(standby.Options{View: t.view, Promoted: promoted, TakeOver: co.takeOver})
	t.writer = client.NewWriter(api.CoreV1(), t.recorder, co.grant.Allows(rbac.PatchClaims))
	t.writer.Throttle = t.throttle
	t.idle = t.idlePods()
	t.recorder.Muted = t.throttle.StandingBy
	return t
}

// replaceable reports whether another process is there to do the coordinator's work.
func (t *term) replaceable() bool { return t.throttle.StandingBy() || t.election.HasStandby() }

func (t *term) runFromStandby(ctx context.Context) {
	t.coordinator.view.Store(t.view)
	t.run(ctx, true)
}

func (t *term) runOncePromoted(ctx context.Context) {
	select {
	case <-t.promoted:
		t.run(ctx, false)
	case <-ctx.Done():
	}
}

// run runs the controllers that a standby has too, or the others.
func (t *term) run(ctx context.Context, inStandby bool) {
	var runs []runner
	for _, c := range controllers {
		if c.inStandby != inStandby {
			continue
		}
		if run := c.build(t); run != nil {
			runs = append(runs, loop.Named(c.name, run))
		}
	}
	loop.All(ctx, runs...)
}

func (t *term) buildRouter() runner {
	return route.New(route.Options{
		View: t.view, Sources: t.sources, Writer: t.writer, Events: t.recorder, Metrics: t.metrics, StandingBy: t.throttle.StandingBy,
	}).Run
}

func (t *term) buildPlacer() runner {
	if !t.config.ImmediateBinding {
		return nil
	}
	return immediate.New(immediate.Options{
		View: t.view, Sources: t.sources, Writer: t.writer, Events: t.recorder, Grace: t.config.RescueGrace,
	}).Run
}

func (t *term) buildVolumeRouter() runner {
	return route.NewVolumeRouter(route.VolumeOptions{
		View: t.view, Live: client.Live{API: t.clients.coordinator.CoreV1()},
		Writer: t.writer, Events: t.recorder, Grace: t.config.RescueGrace,
	}).Run
}

func (t *term) buildRescuer() runner {
	return rescue.New(rescue.Options{
		View: t.view, Client: t.clients.coordinator, Writer: t.writer, Events: t.recorder, Metrics: t.metrics,
		Grace: t.config.RescueGrace, LabelNodes: t.grant.Allows(rbac.LabelNodes), Leading: t.election.Leading, Watched: t.election.Watched,
	}).Run
}

func (t *term) buildRecoverer() runner {
	return lostnode.New(lostnode.Options{
		View: t.view, Client: t.clients.coordinator, Events: t.recorder, Metrics: t.metrics,
		Grace: t.config.LostNodeGrace, MaxPercent: t.config.LostNodeMaxPercent,
		MayDelete: t.grant.Allows(rbac.Recover), Leading: t.election.Leading,
	}).Run
}

func (t *term) buildSnapshotRouter() runner {
	if !t.grant.Allows(rbac.RouteSnapshots) {
		return nil
	}
	router := snapshot.New(snapshot.Options{
		View: t.view, Sources: t.sources, Watch: t.clients.snapshotWatch.VolumeSnapshotContents(), Events: t.recorder,
		Grace: t.config.RescueGrace, LostGrace: t.config.LostNodeGrace, Leading: t.election.Leading,
	})
	t.snapshots = router
	return router.Run
}

func (t *term) buildRetirer() runner {
	return retire.New(retire.Options{View: t.view, Sources: t.sources, Events: t.recorder}).Run
}

func (t *term) buildDiagnoser() runner {
	return diagnose.New(diagnose.Options{
		View: t.view, API: t.clients.coordinator.CoreV1(), Events: t.recorder, Metrics: t.metrics, Grace: t.config.RescueGrace,
	}).Run
}

func (t *term) buildSweeper() runner {
	sweeper := datasource.NewSweeper(datasource.SweeperOptions{
		Client: t.sources, Driver: t.driver, InUse: t.view.SourceInUse,
		Workers: t.config.CloningProtectionThreads, Interval: t.config.SnapshotOrphanSweepInterval,
	})
	t.view.Claims.OnChange(sweeper.ClaimChanged)
	t.view.Heartbeats.OnChange(func(old, _ *model.Heartbeat) {
		if old != nil {
			for _, source := range old.Sources {
				sweeper.Consider(source)
			}
		}
	})
	return sweeper.Run
}
