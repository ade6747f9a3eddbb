package route

import (
	"context"
	"math/rand/v2"
	"time"

	"golang.org/x/time/rate"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// VolumeOptions are a VolumeRouter's dependencies.
type VolumeOptions struct {
	View   *state.View
	Live   client.Live
	Writer *client.Writer
	Events *events.Recorder
	// Grace is how long into a term the labelling of old PVs waits.
	Grace time.Duration
}

// A VolumeRouter labels PVs.
type VolumeRouter struct {
	VolumeOptions
	volumes *loop.Loop[string]
	// rescan queues the PVs that need a node, and backfilling works through backlog, a batch of the unrouted ones.
	rescan, backfilling loop.Task
	backlog             []*model.Volume
	started             time.Time
	inNeed, unrouted    *cache.Index[model.Volume]
	// finalizerRate paces the routing that nobody is waiting for.
	finalizerRate *rate.Limiter
}

// NewVolumeRouter returns a router that follows o.View.
func NewVolumeRouter(o VolumeOptions) *VolumeRouter {
	r := &VolumeRouter{VolumeOptions: o, started: time.Now(), finalizerRate: rate.NewLimiter(1, 1)}
	r.volumes = loop.New(r.syncVolume, loop.Options{Name: "route_volumes", Workers: 8})
	r.rescan = loop.NewTask(r.queueInNeed, loop.Options{})
	r.backfilling = loop.NewTask(r.backfill, loop.Options{RetryStart: time.Second, RetryMax: 5 * time.Minute})
	r.inNeed = o.View.Volumes.IndexBy(func(pv *model.Volume) string { return state.When(r.needsNode(pv), all) })
	r.unrouted = o.View.Volumes.IndexBy(func(pv *model.Volume) string { return state.When(pv.Driver == o.View.Driver && pv.Route == "", all) })
	r.volumes.Resync(r.due)

	o.View.Volumes.OnChange(r.volumeChanged)
	o.View.Heartbeats.OnChange(r.heartbeatChanged)
	o.View.Nodes.OnChange(func(old, current *model.Node) {
		if !model.SameNode(old, current) {
			r.rescan.KickAfter(time.Second)
		}
	})
	return r
}

// Run routes until ctx ends.
func (r *VolumeRouter) Run(ctx context.Context) {
	loop.All(ctx, r.volumes.Run, r.rescan.Run, r.backfilling.Run)
}

func (r *VolumeRouter) due() (due []string) {
	for _, pv := range r.inNeed.Get(all) {
		if pv.Route != "" || !pv.NeedsFinalizer() { // The others wait their turn, by a timer of their own.
			due = append(due, pv.Name)
		}
	}
	return due
}

func (r *VolumeRouter) volumeChanged(_, pv *model.Volume) {
	if pv != nil && pv.Driver == r.View.Driver && (r.needsNode(pv) || pv.EveryNode || (pv.Route != "" && pv.Route != names.Route(pv.Creator))) {
		r.volumes.Add(pv.Name)
	}
}

func (r *VolumeRouter) heartbeatChanged(old, _ *model.Heartbeat) {
	if old == nil {
		r.rescan.KickAfter(gather)
		return
	}
	for _, name := range old.DeletableCopies {
		r.volumes.Add(name)
	}
}

func (r *VolumeRouter) queueInNeed(context.Context) (time.Duration, error) {
	for _, pv := range r.inNeed.Get(all) {
		r.volumes.Add(pv.Name)
	}
	return 0, nil
}

// needsNode reports whether a PV's node has something to do about it now. Other PVs
// of external-provisioner's are labelled by and by, so that an upgrade is no storm of writes.
func (r *VolumeRouter) needsNode(pv *model.Volume) bool {
	return pv.Driver == r.View.Driver && (pv.NeedsDelete() || pv.NeedsFinalizerRemoved() || pv.NeedsFinalizer())
}

func (r *VolumeRouter) syncVolume(ctx context.Context, name string) (time.Duration, error) {
	pv := r.View.Volumes.Get(name)
	if pv == nil || pv.Driver != r.View.Driver {
		return 0, nil
	}
	if pv.EveryNode {
		return 0, r.syncEveryNodeVolume(ctx, pv)
	}
	if pv.Route == "" && !r.needsNode(pv) {
		return 0, nil
	}

	held := r.View.Owner(pv)
	home := held.Node
	// A node that has only just gone may return, and package lostnode speaks once it has not.
	if awaited := held.Status == owner.Lost && r.View.Nodes.Get(pv.Creator) == nil; home == "" && pv.NeedsDelete() && !awaited {
		findings.AnnounceUnowned(r.Events, pv, held)
	}
	if !r.View.Routable(home) || pv.Route == names.Route(home) {
		return 0, nil
	}
	// Old releases of external-provisioner left every PV without its finalizer.
	if pv.Route == "" && pv.NeedsFinalizer() && !r.finalizerRate.Allow() {
		return time.Second + rand.N(time.Duration(r.inNeed.Count(all))*time.Second+1), nil
	}
	_, err := r.Writer.RouteVolume(ctx, pv, names.Route(home))
	return 0, err
}

// backfillRate is how many old PVs are labelled each second.
const backfillRate = 20

// backfill labels the PVs that external-provisioner made, so that their nodes see and remember them.
func (r *VolumeRouter) backfill(ctx context.Context) (time.Duration, error) {
	if left := r.Grace - time.Since(r.started); left > 0 {
		return left, nil // The work that someone is waiting for goes first.
	}
	if len(r.backlog) == 0 {
		r.backlog = r.unrouted.Get(all)
	}
	ownerOf := r.View.Owners()
	for written := 0; len(r.backlog) > 0 && written < backfillRate; r.backlog = r.backlog[1:] {
		pv := r.View.Volumes.Get(r.backlog[0].Name)
		if pv == nil || pv.Route != "" {
			continue
		}
		if h := r.View.Heartbeat(ownerOf(pv).Node); h != nil && h.Journal != nil && !h.Unrouted {
			if _, err := r.Writer.RouteVolume(ctx, pv, names.Route(h.Node)); err != nil {
				r.backlog = r.backlog[1:] // One that is refused must not hold up the rest.
				return 0, err
			}
			written++
		}
	}
	if len(r.backlog) > 0 {
		return time.Second, nil
	}
	r.backlog = nil
	return 2 * loop.ResyncPeriod, nil
}

// syncEveryNodeVolume keeps the PV visible to all nodes. After a switch to
// Retain it keeps the finalizer until each of them knows, as one that missed the
// switch would take the PV's removal for leave to delete its copy.
func (r *VolumeRouter) syncEveryNodeVolume(ctx context.Context, pv *model.Volume) error {
	if pv.Route != names.RouteToAll {
		_, err := r.Writer.RouteVolume(ctx, pv, names.RouteToAll)
		return err
	}
	if pv.NeedsFinalizerRemoved() && !r.View.WouldDeleteCopy(pv.Name) {
		return r.Live.SetFinalizer(ctx, pv, false)
	}
	return nil
}
