package route

import (
	"context"
	"math/rand/v2"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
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
	// wasBound holds, by name, the PVs that no provisioner wrote and that were seen to lose their claim, until they are marked so.
	wasBound loop.Map[string, types.UID]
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

func (r *VolumeRouter) volumeChanged(old, pv *model.Volume) {
	if pv == nil || pv.Driver != r.View.Driver {
		return
	}
	wasBound := old != nil && old.UID == pv.UID && old.Bound
	lostClaim := wasBound && pv.Released && !pv.BeingReplaced()
	if lostClaim && !pv.Original {
		r.wasBound.Set(pv.Name, pv.UID)
		r.volumes.Add(pv.Name)
	}
	mayBeMisrouted := pv.Route != "" && pv.Route != names.Route(pv.Creator)
	if r.needsNode(pv) || pv.EveryNode || mayBeMisrouted {
		r.volumes.Add(pv.Name)
	}
}

func (r *VolumeRouter) heartbeatChanged(old, _ *model.Heartbeat) {
	if old == nil {
		r.rescan.KickAfter(gather)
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
	if pv.Driver != r.View.Driver {
		return false
	}
	return pv.NeedsDelete() || pv.NeedsFinalizerRemoved() || pv.NeedsFinalizer()
}

func (r *VolumeRouter) syncVolume(ctx context.Context, name string) (time.Duration, error) {
	pv := r.View.Volumes.Get(name)
	if pv == nil || pv.Driver != r.View.Driver {
		r.wasBound.Delete(name)
		return 0, nil
	}
	if uid, _ := r.wasBound.Get(name); uid == pv.UID && !pv.Original {
		return 0, r.Writer.MarkBound(ctx, pv) // Its node may never have seen it bound. The change brings it back here.
	}
	r.wasBound.Delete(name)
	if pv.EveryNode {
		return 0, r.syncEveryNodeVolume(ctx, pv)
	}
	if pv.Route == "" && !r.needsNode(pv) {
		return 0, nil
	}
	return r.routeToOwner(ctx, pv)
}

func (r *VolumeRouter) routeToOwner(ctx context.Context, pv *model.Volume) (time.Duration, error) {
	held := r.View.Owner(pv)
	home := held.Node
	// A node that has only just gone may return, and package lostnode speaks once it has not.
	awaited := held.Status == owner.Lost && r.View.Nodes.Get(pv.Creator) == nil
	if home == "" && pv.NeedsDelete() && !awaited {
		findings.AnnounceUnowned(r.Events, pv, held)
	}
	if !r.View.Routable(home) || pv.Route == names.Route(home) {
		return 0, nil
	}
	// Old releases of external-provisioner left every PV without its finalizer.
	if pv.Route == "" && pv.NeedsFinalizer() {
		if allowed := r.finalizerRate.Allow(); !allowed {
			return time.Second + rand.N(time.Duration(r.inNeed.Count(all))*time.Second+1), nil
		}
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
	for written := 0; len(r.backlog) > 0 && written < backfillRate; {
		pv := r.View.Volumes.Get(r.backlog[0].Name)
		r.backlog = r.backlog[1:] // First, as one that is refused must not hold up the rest.
		if pv == nil || pv.Route != "" {
			continue
		}
		h := r.View.Heartbeat(ownerOf(pv).Node)
		if h == nil || h.Unrouted {
			continue
		}
		if _, err := r.Writer.RouteVolume(ctx, pv, names.Route(h.Node)); err != nil {
			return 0, err
		}
		written++
	}
	if len(r.backlog) > 0 {
		return time.Second, nil
	}
	r.backlog = nil
	return 2 * loop.ResyncPeriod, nil
}

// syncEveryNodeVolume keeps the PV visible to all nodes, and removes its finalizer after a switch to Retain.
func (r *VolumeRouter) syncEveryNodeVolume(ctx context.Context, pv *model.Volume) error {
	if pv.Route != names.RouteToAll {
		_, err := r.Writer.RouteVolume(ctx, pv, names.RouteToAll)
		return err
	}
	if pv.NeedsFinalizerRemoved() {
		return r.Live.SetFinalizer(ctx, pv, false)
	}
	return nil
}
