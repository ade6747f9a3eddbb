// Package route gets claims and PVs to the node that must act on them, by
// setting the label that the node's sidecar watches.
package route

import (
	"context"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/nudge"
)

// Options are a Router's dependencies.
type Options struct {
	View    *state.View
	Client  kubernetes.Interface
	Sources datasource.Client
	Writer  *client.Writer
	Events  *events.Recorder
	Metrics *metrics.Cluster
	// Grace is how long into a term the labelling of old PVs waits.
	Grace time.Duration
}

// A Router labels claims and PVs.
type Router struct {
	Options
	claims, volumes *loop.Loop[string]
	// rescan queues the PVs that need a node and the bound claims that do.
	rescan loop.Task
	// backfilling works through backlog, a batch of the unrouted PVs.
	backfilling             loop.Task
	backlog                 []*model.Volume
	started                 time.Time
	volumesInNeed, unrouted *cache.Index[model.Volume]
	claimsInNeed            *cache.Index[model.Claim]
	// finalizerRate paces the routing that nobody is waiting for.
	finalizerRate *rate.Limiter
	nudger        *nudge.Nudger

	incomplete, podless loop.Timers[types.UID]
	moves               loop.Map[types.UID, moves]
	// helperLeft holds, for a populator's target, the node that its helper was released from.
	helperLeft loop.Map[types.UID, string]
}

const all = "all"

// New returns a router that follows o.View.
func New(o Options) *Router {
	r := &Router{Options: o, started: time.Now(), finalizerRate: rate.NewLimiter(1, 1)}
	r.claims = loop.New(r.syncClaim, loop.Options{Name: "route_claims", Workers: 16})
	r.volumes = loop.New(r.syncVolume, loop.Options{Name: "route_volumes", Workers: 8})
	r.nudger = r.newNudger()
	r.rescan = loop.NewTask(r.queueWaiting, loop.Options{})
	r.volumesInNeed = o.View.Volumes.IndexBy(func(pv *model.Volume) string { return state.When(r.needsNode(pv), all) })
	r.backfilling = loop.NewTask(r.backfill, loop.Options{RetryStart: time.Second, RetryMax: 5 * time.Minute})
	r.unrouted = o.View.Volumes.IndexBy(func(pv *model.Volume) string { return state.When(pv.Driver == o.View.Driver && pv.Route == "", all) })
	r.claimsInNeed = o.View.Claims.IndexBy(func(c *model.Claim) string { return state.When(c.Needs != 0, all) })

	r.claims.Resync(r.due)
	r.volumes.Resync(func() (due []string) {
		for _, pv := range r.volumesInNeed.Get(all) {
			if pv.Route != "" || !pv.NeedsFinalizer() { // The others wait their turn, by a timer of their own.
				due = append(due, pv.Name)
			}
		}
		return due
	})

	o.View.Claims.OnChange(r.claimChanged)
	o.View.Volumes.OnChange(r.volumeChanged)
	o.View.Heartbeats.OnChange(r.heartbeatChanged)
	o.View.Classes.OnEach(func(*model.Class) { r.rescan.KickAfter(100 * time.Millisecond) })
	o.View.Nodes.OnChange(func(old, current *model.Node) {
		if !model.SameNode(old, current) {
			r.rescan.KickAfter(time.Second)
		}
	})
	o.View.Pods.OnEach(func(pod *model.Pod) {
		for _, c := range o.View.Mounted(pod) {
			r.queueIfSelected(c)
		}
	})
	return r
}

// Run routes until ctx ends.
func (r *Router) Run(ctx context.Context) {
	loop.All(ctx, r.claims.Run, r.volumes.Run, r.rescan.Run, r.nudger.Run, r.backfilling.Run)
}

func (r *Router) claimChanged(old, current *model.Claim) {
	if old != nil && (current == nil || !current.Pending()) {
		r.incomplete.Delete(old.UID)
		r.podless.Delete(old.UID)
		r.moves.Delete(old.UID)
		r.helperLeft.Delete(old.UID)
	}
	if old != nil && old.Selected != "" && current != nil && current.Pending() && current.Selected == "" {
		if target := r.View.Target(current); target != nil {
			r.helperLeft.Set(target.UID, old.Selected)
			r.claims.Add(target.Key())
		}
	}
	if r.lostNode(old, current) {
		r.nudger.Follow(current)
	}
	if current != nil && r.concerns(current) {
		r.claims.Add(current.Key())
	}
	// A claim's gang may have become complete, or have fallen apart.
	if old != nil && old.Pending() {
		for _, name := range old.Gang {
			r.queueIfSelected(r.View.Claims.Get(cache.Key(old.Namespace, name)))
		}
		schedulerAtWork := old.Selected == "" && current != nil && current.Selected != ""
		for _, pod := range r.View.PodsOf(old) {
			for _, sibling := range r.View.Mounted(pod) {
				if schedulerAtWork && sibling.Selected == current.Selected {
					r.incomplete.Delete(sibling.UID)
				}
				r.queueIfSelected(sibling)
			}
		}
	}
}

// due returns the claims that are pending, or bound and in need of their node.
func (r *Router) due() (keys []string) {
	for _, c := range slices.Concat(r.View.Unbound(), r.claimsInNeed.Get(all)) {
		if r.concerns(c) {
			keys = append(keys, c.Key())
		}
	}
	return keys
}

// concerns spares the queue the bound claims that need nothing, which is nearly all.
func (r *Router) concerns(c *model.Claim) bool {
	if c.Volume == "" {
		return c.Provisioner == r.View.Driver || c.Route != ""
	}
	return c.Needs != 0 || (c.Route != "" && c.Route != names.Route(c.Selected))
}

func (r *Router) queueIfSelected(c *model.Claim) {
	if c != nil && c.Selected != "" && c.Awaits(r.View.Driver) {
		r.claims.Add(c.Key())
	}
}

func (r *Router) volumeChanged(_, pv *model.Volume) {
	if pv != nil && pv.Driver == r.View.Driver && (r.needsNode(pv) || pv.EveryNode || (pv.Route != "" && pv.Route != names.Route(pv.Creator))) {
		r.volumes.Add(pv.Name)
	}
}

func (r *Router) heartbeatChanged(old, current *model.Heartbeat) {
	if old != nil {
		for _, name := range old.DeletableCopies {
			r.volumes.Add(name)
		}
	}
	if current != nil && (old == nil || old.Serves != current.Serves) {
		for _, c := range r.View.AwaitingOn.Get(current.Node) {
			r.claims.Add(c.Key())
		}
		r.rescan.KickAfter(100 * time.Millisecond)
	}
}

func (r *Router) queueWaiting(context.Context) (time.Duration, error) {
	for _, pv := range r.volumesInNeed.Get(all) {
		r.volumes.Add(pv.Name)
	}
	for _, c := range r.claimsInNeed.Get(all) {
		r.claims.Add(c.Key())
	}
	return 0, nil
}
