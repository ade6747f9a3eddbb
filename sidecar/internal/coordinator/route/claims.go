package route

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

const (
	// siblingTimeout is how long the scheduler has to select a node for the rest
	// of a pod's claims. It writes them one by one, and never takes one back.
	siblingTimeout = 10 * time.Second
	// perWaitingPod adds to it, as each write queues behind those for other pods
	// in the scheduler's rate limiter. This suits 20 requests a second; the default is 50.
	perWaitingPod = 50 * time.Millisecond
	// podLag is how long a claim that the scheduler selected waits for its pod to
	// come through the other watch. Routed without it, it would have no gang.
	podLag = 3 * time.Second
	// recheck is the pace for held claims whose way clears without a watch event of ours.
	recheck = 2 * time.Second
)

// syncClaim writes to a pending claim only after the scheduler and the PV
// controller have, and before the PV exists, so as not to make their writes conflict.
func (r *Router) syncClaim(ctx context.Context, key string) (time.Duration, error) {
	c := r.View.Claims.Get(key)
	switch {
	case c == nil:
		return 0, nil
	case c.Volume != "":
		return r.announceUnmodified(c), r.routeBound(ctx, c)
	case c.Terminating:
		return 0, nil
	case c.Provisioner != r.View.Driver:
		if c.Provisioner == "" && r.View.Class(c.Class) != nil && c.Selected == "" {
			return 0, r.setRoute(ctx, c, "") // Copied along with a manifest.
		}
		return 0, nil
	}

	if nodeState := r.View.NodeState(c.Selected); nodeState == placement.Foreign && !c.EveryNode {
		return 0, nil
	}
	class := r.View.Class(c.Class)
	findings.AnnounceClaim(r.Events, c, r.View.Driver, class)
	switch helperLeft, _ := r.helperLeft.Get(c.UID); {
	case helperLeft != "" && helperLeft == c.Selected:
		return 0, r.releaseTarget(ctx, c)
	case c.EveryNode && class != nil && class.EveryNodeRefusal(c) == "":
		return 0, r.setRoute(ctx, c, names.RouteToAll)
	case c.EveryNode:
		return recheck, r.setRoute(ctx, c, "")
	case !c.Ordinary() || c.Selected == "":
		return 0, r.setRoute(ctx, c, "")
	}
	return r.routeSelected(ctx, c)
}

// releaseTarget has a populator's target follow its helper. The populator would
// otherwise keep using the node that the helper had to leave.
func (r *Router) releaseTarget(ctx context.Context, c *model.Claim) error {
	released, err := r.Writer.Reschedule(ctx, c)
	if released {
		r.helperLeft.Delete(c.UID)
		r.warnHelperReleased(c)
	}
	return err
}

func (r *Router) setRoute(ctx context.Context, c *model.Claim, route string) error {
	if c.Route == route && c.Gang == nil {
		return nil
	}
	_, err := r.Writer.Route(ctx, c, route, nil)
	return err
}

func (r *Router) routeSelected(ctx context.Context, c *model.Claim) (time.Duration, error) {
	route := names.Route(c.Selected)
	if c.Route == route && r.gangStands(c) && c.Source == nil {
		r.incomplete.Delete(c.UID)
		return 0, nil
	}
	if c.Scheduled && c.Route != route && r.View.SeePods && len(r.View.PodsMounting(c.Key())) == 0 {
		if left := r.podless.Left(c.UID, podLag); left > 0 {
			return left, nil
		}
	}
	gang, pods, complete := r.gangOf(c)
	if rest, pods := r.leftBehind(c); !complete && rest != nil {
		if again, held, err := r.followSource(ctx, c, rest, pods); held || err != nil {
			return again, err
		}
	}
	if !complete && (c.Route != route || !r.gangStands(c)) {
		untried, unschedulable := r.View.Backlog(c.Namespace)
		if left := r.incomplete.Left(c.UID, siblingTimeout+time.Duration(untried+unschedulable)*perWaitingPod); left > 0 {
			return left, nil
		}
		if !r.pinned(c) {
			return 0, r.releaseIncomplete(ctx, c)
		}
	} else {
		r.incomplete.Delete(c.UID)
	}

	if again, held, err := r.followSource(ctx, c, gang, pods); held || err != nil {
		return again, err
	}
	if !r.View.Routable(c.Selected) || (c.Route == route && r.gangStands(c)) {
		return 0, nil // A node's first sign of life brings its claims back here.
	}
	_, err := r.Writer.Route(ctx, c, route, state.Names(gang))
	return 0, err
}

// gangStands reports whether every claim in c's recorded gang exists, and selects c's node.
// Bound ones are left in, as rewriting the list would race with the PV controller.
func (r *Router) gangStands(c *model.Claim) bool {
	return !slices.ContainsFunc(c.Gang, func(name string) bool {
		sibling := r.View.Claims.Get(cache.Key(c.Namespace, name))
		return sibling == nil || sibling.Selected != c.Selected
	})
}

// gangOf returns the claims to be made together with c, and their pods. It is
// incomplete if every pod that mounts c has a claim that is not selected for c's node.
func (r *Router) gangOf(c *model.Claim) (gang []*model.Claim, pods []*model.Pod, complete bool) {
	gang = []*model.Claim{c}
	if r.View.Immediate(c) && slices.ContainsFunc(c.Gang, func(name string) bool {
		sibling := r.View.Claims.Get(cache.Key(c.Namespace, name))
		return sibling != nil && r.View.Awaited(sibling) == state.Nowhere
	}) {
		return gang, nil, false // Its gang is being placed, claim by claim.
	}
	mounting, members := r.View.PodsOf(c), sets.New(c.UID)
	for _, pod := range mounting {
		siblings := r.View.Siblings(c, pod)
		if slices.ContainsFunc(siblings, func(sibling *model.Claim) bool { return sibling.Selected != c.Selected }) {
			continue
		}
		pods = append(pods, pod)
		for _, sibling := range siblings {
			if !members.Has(sibling.UID) {
				members.Insert(sibling.UID)
				gang = append(gang, sibling)
			}
		}
	}
	return gang, pods, len(mounting) == 0 || len(pods) > 0
}

// pinned reports whether someone chose c's node by hand, and one of its pods could
// run there. Such a claim is made by itself, and the pod's other claims follow it.
func (r *Router) pinned(c *model.Claim) bool {
	node := r.View.Nodes.Get(c.Selected)
	return !c.Scheduled && c.Gang == nil && node != nil && slices.ContainsFunc(r.View.PodsOf(c), func(pod *model.Pod) bool {
		return placement.Selects(pod, node)
	})
}

// releaseIncomplete releases a claim whose siblings did not come: while it is selected, its pod can go to no other node.
func (r *Router) releaseIncomplete(ctx context.Context, c *model.Claim) error {
	released, err := r.Writer.Reschedule(ctx, c)
	if released {
		r.incomplete.Delete(c.UID)
		r.Metrics.Rescued(names.PodIncomplete)
		r.warnPodIncomplete(c)
	}
	return err
}

// announceUnmodified warns of new attributes that nobody takes up, and returns when to look again.
func (r *Router) announceUnmodified(c *model.Claim) time.Duration {
	pv := r.View.Volumes.Get(c.Volume)
	if !c.Needs.Overlaps(model.Modify) || c.ModifyBegun || pv == nil || pv.Driver != r.View.Driver {
		return 0
	}
	node := r.View.Owner(pv).Node
	if h := r.View.Heartbeat(node); !pv.EveryNode && (h == nil || h.Unrouted || h.Serves.Overlaps(model.Modify)) {
		return 0
	}
	left := r.unmodified.Left(c.UID, findings.ModifyGrace)
	if left <= 0 {
		findings.AnnounceUnmodified(r.Events, c, node)
	}
	return left
}

// routeBound routes a bound claim if it needs something that its node serves, and corrects a wrong label.
func (r *Router) routeBound(ctx context.Context, c *model.Claim) error {
	pv := r.View.Volumes.Get(c.Volume)
	switch {
	case pv == nil || pv.Driver != r.View.Driver:
		return nil
	case pv.EveryNode:
		if c.NeedsResize() {
			r.warnCopiesCannotGrow(c)
		}
		return nil
	}
	home := r.View.Owner(pv).Node
	h := r.View.Heartbeat(home)
	needed := h != nil && c.Needs.Overlaps(h.Serves)
	if h == nil || (c.Route == "" && !needed) {
		return nil
	}
	if needed && pv.Route != names.Route(home) {
		if routed, err := r.Writer.RouteVolume(ctx, pv, names.Route(home)); err != nil {
			return err
		} else if !routed {
			r.claims.AddAfter(c.Key(), recheck)
		}
	}
	return r.setRoute(ctx, c, names.Route(home))
}
