package sidecar

import (
	"cmp"
	"context"
	"os"
	"runtime/debug"
	"time"

	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/diagnose"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/immediate"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/lostnode"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/move"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/rescue"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/route"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/snapshot"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/standby"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A term is one process's time as the standby, as the coordinator, or as one and then the other.
type term struct {
	*coordinator
	view     *state.View
	gate     *standby.Gate
	recorder *events.Recorder
	writer   *client.Writer
	sources  datasource.Client
}

// A controller is one thing that the coordinator does.
type controller struct {
	name string
	// inStandby controllers also run in the standby, behind its gate.
	inStandby bool
	// build is called once the view is full. It returns no runner for a controller that is off.
	build func(*term) runner
}

var controllers = []controller{
	{name: "route", build: (*term).buildRouter, inStandby: true},
	{name: "immediate", build: (*term).buildPlacer, inStandby: true},
	{name: "volumes", build: (*term).buildVolumeRouter},
	{name: "rescue", build: (*term).buildRescuer},
	{name: "lostnode", build: (*term).buildRecoverer},
	{name: "diagnose", build: (*term).buildDiagnoser},
	{name: "snapshots", build: (*term).buildSnapshotRouter},
	{name: "move", build: (*term).buildMover},
	{name: "sources", build: (*term).buildSweeper},
}

// serve runs one term. It returns early, with the reason, if the process is unfit for the role.
func (co *coordinator) serve(ctx context.Context, promoted <-chan struct{}) (unfit error) {
	defer debug.FreeOSMemory() // A sidecar goes back to costing what its own node does.
	if os.Getenv("GOGC") == "" {
		// Nearly all of the heap is the view, which is never garbage. Headroom to double it would go to waste.
		defer debug.SetGCPercent(debug.SetGCPercent(50))
	}
	defer co.metrics.EndTerm()
	ctx, stop := context.WithCancel(klog.NewContext(ctx, klog.FromContext(ctx).WithName("coordinator")))
	defer stop()
	t := co.newTerm(ctx, promoted)
	defer t.recorder.Close()
	defer co.view.Store(nil)

	caches := t.view.Caches()
	loop.All(ctx, func(ctx context.Context) {
		follow(ctx, caches, func(ctx context.Context) {
			co.view.Store(t.view)
			t.run(ctx, true)
		}, func(ctx context.Context) {
			select {
			case <-promoted:
				t.run(ctx, false)
			case <-ctx.Done():
			}
		})
	}, func(ctx context.Context) {
		defer stop()
		unfit = standby.AwaitUnfit(ctx, caches, co.election.Duration(), func() bool { return t.gate.StandingBy() || co.election.HasStandby() })
	})
	if unfit != nil {
		co.events.Warn(co.self, names.CoordinatorResigned, "%s gives up coordinating for driver %s, as it %v. Another process takes over if there is one.", co.election.Identity, co.driver, unfit)
	}
	return unfit
}

func (co *coordinator) newTerm(ctx context.Context, promoted <-chan struct{}) *term {
	api := co.clients.coordinator
	t := &term{coordinator: co, sources: co.clients.sources(api), recorder: events.NewRecorder(ctx, api.CoreV1(), co.driver+"_coordinator", co.node)}
	t.view = state.New(state.Options{
		Client: co.clients.watch, Driver: co.driver, LeaseNamespace: co.config.leaseNamespace(), CapacityNamespace: co.config.capacityNamespace(),
		SeePods: co.grant.Allows(rbac.SeePods), SeeCapacity: co.grant.Allows(rbac.WithdrawCapacity), Moves: co.grant.Allows(rbac.Move),
		LastLed: co.lastLed, Age: co.clients.LeastAge,
	})
	t.gate = standby.New(standby.Options{View: t.view, Promoted: promoted, TakeOver: co.takeOver})
	t.writer = client.NewWriter(api.CoreV1(), t.recorder, co.grant.Allows(rbac.PatchClaims))
	t.writer.Gate, t.recorder.Muted = t.gate, t.gate.StandingBy
	return t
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
	return route.New(route.Options{View: t.view, Sources: t.sources, Writer: t.writer, Events: t.recorder, Metrics: t.metrics, StandingBy: t.gate.StandingBy}).Run
}

func (t *term) buildPlacer() runner {
	if !t.config.ImmediateBinding {
		return nil
	}
	return immediate.New(immediate.Options{View: t.view, Sources: t.sources, Writer: t.writer, Events: t.recorder, Grace: t.config.RescueGrace}).Run
}

func (t *term) buildVolumeRouter() runner {
	return route.NewVolumeRouter(route.VolumeOptions{
		View: t.view, Live: client.Live{API: t.clients.coordinator.CoreV1()}, Writer: t.writer, Events: t.recorder, Grace: t.config.RescueGrace,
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
		Grace: t.config.LostNodeGrace, MaxPercent: t.config.LostNodeMaxPercent, MayDelete: t.grant.Allows(rbac.Recover), Leading: t.election.Leading,
	}).Run
}

func (t *term) buildSnapshotRouter() runner {
	if !t.grant.Allows(rbac.RouteSnapshots) {
		return nil
	}
	return snapshot.New(snapshot.Options{
		View: t.view, Sources: t.sources, Watch: t.clients.snapshotWatch.VolumeSnapshotContents(), Events: t.recorder,
		Grace: t.config.RescueGrace, LostGrace: t.config.LostNodeGrace, Leading: t.election.Leading,
	}).Run
}

func (t *term) buildMover() runner {
	c := t.config
	if !t.view.Moves {
		return move.NewRefuser(t.view, t.recorder, cmp.Or(t.grant.Lack(rbac.Move), "the coordinator has no --mover-image")).Run
	}
	bandwidth, _ := c.moverBandwidth() // It has been validated.
	return move.New(move.Options{
		View: t.view, API: t.clients.moves, Watch: t.clients.watch, Sources: t.sources, Events: t.recorder, Metrics: t.metrics, PerNode: c.MovesPerNode,
		Settings: move.Settings{
			Namespace: c.leaseNamespace(), Image: c.MoverImage, ServiceAccount: c.MoverServiceAccount, Bandwidth: bandwidth, Grace: c.RescueGrace,
		},
	}).Run
}

func (t *term) buildDiagnoser() runner {
	return diagnose.New(diagnose.Options{View: t.view, Events: t.recorder, Metrics: t.metrics, Grace: t.config.RescueGrace}).Run
}

func (t *term) buildSweeper() runner {
	sweeper := datasource.NewSweeper(datasource.SweeperOptions{
		Client: t.sources, Driver: t.driver, InUse: t.view.SourceInUse, Workers: t.config.CloningProtectionThreads, Interval: t.config.SnapshotOrphanSweepInterval,
	})
	t.view.Claims.OnChange(sweeper.ClaimChanged)
	t.view.Heartbeats.OnChange(func(old, _ *model.Heartbeat) {
		if old != nil {
			for _, copied := range old.Sources {
				sweeper.Consider(copied)
			}
		}
	})
	return sweeper.Run
}
