// Package route gets claims and PVs to the node that must act on them, by
// setting the label that the node's sidecar watches.
package route

import (
	"cmp"
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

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
	Sources datasource.Client
	Writer  *client.Writer
	Events  *events.Recorder
	Metrics *metrics.Cluster
	// StandingBy reports whether another process is the coordinator.
	StandingBy func() bool
}

// A Router labels claims. It runs in the standby too.
type Router struct {
	Options
	claims *loop.Loop[string]
	// rescan queues the bound claims that need their node.
	rescan  loop.Task
	inNeed  *cache.Index[model.Claim]
	nudger  *nudge.Nudger
	running *state.RunningPods

	incomplete, podless, unmodified loop.Timers[types.UID]
	// reassignments slows down a tug of war with a populator that keeps resetting a claim's node.
	reassignments *loop.Damper
	// helperLeft holds, for a populator's target, the node that its helper was rescheduled from.
	helperLeft loop.Map[types.UID, string]
	// doubts checks the node of a target that a claim of another namespace has left.
	doubts  *loop.Loop[doubt]
	doubted loop.Timers[doubt]
}

const (
	// all is the one term of an index that serves as a set.
	all = "all"
	// gather lets changes in quick succession share a rescan.
	gather = 250 * time.Millisecond
)

// New returns a router that follows o.View.
func New(o Options) *Router {
	r := &Router{Options: o, reassignments: loop.NewDamper(1, 4*time.Minute), running: o.View.FollowRunningPods(o.Sources.Core)}
	r.claims = loop.New(r.syncClaim, loop.Options{Name: "route_claims", Workers: 16})
	r.doubts = loop.New(r.syncDoubt, loop.Options{})
	r.nudger = r.newNudger()
	r.rescan = loop.NewTask(r.queueInNeed, loop.Options{})
	r.inNeed = o.View.Claims.IndexBy(func(c *model.Claim) string { return state.When(c.Needs != 0, all) })
	r.claims.Resync(r.due)

	o.View.Claims.OnChange(r.claimChanged)
	o.View.Heartbeats.OnChange(func(old, current *model.Heartbeat) {
		if current != nil && (old == nil || old.Serves != current.Serves) {
			r.nodeChanged(current.Node)
		}
	})
	o.View.Classes.OnEach(func(*model.Class) { r.rescan.KickAfter(gather) })
	o.View.Nodes.OnChange(func(old, current *model.Node) {
		if !model.SameNode(old, current) {
			r.nodeChanged(cmp.Or(current, old).Name)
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
	loop.All(ctx, r.claims.Run, r.doubts.Run, r.rescan.Run, r.nudger.Run)
}

func (r *Router) claimChanged(old, current *model.Claim) {
	if old != nil {
		r.forgetSettled(old, current)
		r.noteReselection(old, current)
	}
	if r.lostNode(old, current) {
		r.nudger.Follow(current)
	}
	if current != nil && r.concerns(current) {
		r.claims.Add(current.Key())
	}
	if old != nil && bearsOnSiblings(old, current) {
		r.wakeGang(old)
		for _, pod := range r.View.PodsOf(old) {
			r.wakeSiblings(pod, old, current)
		}
	}
}

// forgetSettled drops what is remembered of waits that a change has ended.
func (r *Router) forgetSettled(old, current *model.Claim) {
	if !old.StillPendingAs(current) {
		r.incomplete.Delete(old.UID)
		r.podless.Delete(old.UID)
		r.helperLeft.Delete(old.UID)
	}
	if current == nil || !current.Needs.Overlaps(model.Modify) {
		r.unmodified.Delete(old.UID)
	}
}

// noteReselection acts on a change that has taken a claim from its node.
func (r *Router) noteReselection(old, current *model.Claim) {
	if current == nil || old.Selected == "" || old.Selected == current.Selected {
		return
	}
	rescheduled := current.Pending() && current.Selected == ""
	if target := r.View.Target(current); rescheduled && target != nil {
		r.helperRescheduled(target, old)
	}
	// Reassignments are counted as they are seen, so that the coordinator and its standby keep one pace.
	reassigned := current.Route != "" && current.Route == names.Route(current.Selected)
	if reassigned {
		r.reassignments.Count(current.UID)
	}
}

// due returns the claims that are pending, or bound and in need of their node.
func (r *Router) due() (keys []string) {
	for _, c := range slices.Concat(r.View.Unbound(), r.inNeed.Get(all)) {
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
	misrouted := c.Route != "" && c.Route != names.Route(c.Selected)
	return c.Needs != 0 || misrouted
}

func (r *Router) queueIfSelected(c *model.Claim) {
	if c != nil && c.Selected != "" && c.Awaits(r.View.Driver) {
		r.claims.Add(c.Key())
	}
}

func (r *Router) nodeChanged(node string) {
	for _, c := range r.View.AwaitingOn.Get(node) {
		r.claims.Add(c.Key())
	}
	r.rescan.KickAfter(gather)
}

func (r *Router) queueInNeed(context.Context) (time.Duration, error) {
	for _, c := range r.inNeed.Get(all) {
		r.claims.Add(c.Key())
	}
	return 0, nil
}
