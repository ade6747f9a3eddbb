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
	// siblingSilence is how much of that passes without an event, as the scheduler is usually done by then.
	siblingSilence = 2 * time.Second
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
		again := r.announceUnmodified(c)
		return again, r.routeBound(ctx, c)
	case c.Terminating:
		return 0, nil
	case c.Provisioner == r.View.Driver:
		return r.routePending(ctx, c)
	case c.Provisioner == "" && r.View.Class(c.Class) != nil && c.Selected == "":
		return 0, r.setRoute(ctx, c, "") // The label came along with a manifest.
	}
	return 0, nil
}

// routePending routes a claim that Kubernetes has asked the driver for.
func (r *Router) routePending(ctx context.Context, c *model.Claim) (time.Duration, error) {
	if r.View.NodeState(c.Selected) == placement.Foreign && !c.EveryNode {
		return 0, nil
	}
	class := r.View.Class(c.Class)
	findings.AnnounceClaim(r.Events, c, r.View.Driver, class)
	helperLeft, _ := r.helperLeft.Get(c.UID)
	switch {
	case helperLeft != "" && helperLeft == c.Selected:
		return 0, r.rescheduleTarget(ctx, c)
	case c.EveryNode && class != nil && class.EveryNodeRefusal(c) == "":
		return 0, r.setRoute(ctx, c, names.RouteToAll)
	case c.EveryNode:
		return recheck, r.setRoute(ctx, c, "")
	}
	hold, err := r.View.HoldOn(ctx, c)
	switch {
	case err != nil:
		return 0, err
	case hold != nil:
		return recheck, r.hold(ctx, c, hold)
	case !c.Ordinary() || c.Selected == "":
		return 0, r.setRoute(ctx, c, "")
	case c.Route == "" && r.strandsPod(c):
		return 0, r.rescheduleStranding(ctx, c)
	}
	return r.routeSelected(ctx, c)
}

// rescheduleTarget has a populator's target follow its helper. The populator would
// otherwise keep using the node that the helper had to leave.
func (r *Router) rescheduleTarget(ctx context.Context, c *model.Claim) error {
	rescheduled, err := r.Writer.Reschedule(ctx, c)
	if rescheduled {
		r.helperLeft.Delete(c.UID)
		r.warnHelperRescheduled(c)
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
	if r.routed(c) && c.Source == nil {
		r.incomplete.Delete(c.UID)
		return 0, nil
	}
	if left := r.awaitPod(c); left > 0 {
		return left, nil
	}
	gang, pods, complete := r.gangOf(c)
	if !complete {
		again, held, err := r.catchUp(ctx, c)
		if held || err != nil {
			return again, err
		}
	}
	if complete || r.routed(c) {
		r.incomplete.Delete(c.UID)
	} else {
		if again := r.awaitSiblings(c); again > 0 {
			return again, nil
		}
		if !r.pinned(c) {
			return 0, r.rescheduleIncomplete(ctx, c)
		}
	}

	again, held, err := r.followSource(ctx, c, gang, pods)
	if held || err != nil {
		return again, err
	}
	if !r.View.Routable(c.Selected) || r.routed(c) {
		return 0, nil // A node's first sign of life brings its claims back here.
	}
	_, err = r.Writer.Route(ctx, c, names.Route(c.Selected), state.Names(gang))
	return 0, err
}

// routed reports whether c is labelled for its selected node, with a gang that stands.
func (r *Router) routed(c *model.Claim) bool {
	return c.Route == names.Route(c.Selected) && r.gangStands(c)
}

// awaitPod returns how much longer to wait for the pod that the scheduler has selected c's node for.
func (r *Router) awaitPod(c *model.Claim) time.Duration {
	justScheduled := c.Scheduled && c.Route != names.Route(c.Selected)
	if !justScheduled || !r.View.SeePods || len(r.View.PodsMounting(c.Key())) > 0 {
		return 0
	}
	return r.podless.Left(c.UID, podLag)
}

// awaitSiblings says what c waits for, once that is worth saying. It returns when to look again, or zero if the wait is over.
func (r *Router) awaitSiblings(c *model.Claim) time.Duration {
	untried, unschedulable := r.View.Backlog(c.Namespace)
	left := r.incomplete.Left(c.UID, siblingTimeout+time.Duration(untried+unschedulable)*perWaitingPod)
	if left <= 0 {
		return 0
	}
	if silence := left - (siblingTimeout - siblingSilence); silence > 0 {
		return silence
	}
	r.noteWaitingForClaims(c)
	return left
}

// gangBeingPlaced reports whether c is an Immediate claim whose gang is being given its node, claim by claim.
func (r *Router) gangBeingPlaced(c *model.Claim) bool {
	return r.View.Immediate(c) && slices.ContainsFunc(c.Gang, func(name string) bool {
		sibling := r.View.Claims.Get(cache.Key(c.Namespace, name))
		return sibling != nil && r.View.Awaited(sibling) == state.Nowhere
	})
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
	if r.gangBeingPlaced(c) {
		return gang, nil, false
	}
	mounting := r.View.PodsOf(c)
	members := sets.New(c.UID)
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
	byHand := !c.Scheduled && c.Gang == nil
	if !byHand || node == nil {
		return false
	}
	return slices.ContainsFunc(r.View.PodsOf(c), func(pod *model.Pod) bool { return placement.Selects(pod, node) })
}

// rescheduleIncomplete reschedules a claim whose siblings did not come: while it is selected, its pod can go to no other node.
func (r *Router) rescheduleIncomplete(ctx context.Context, c *model.Claim) error {
	rescheduled, err := r.Writer.Reschedule(ctx, c)
	if rescheduled {
		r.incomplete.Delete(c.UID)
		r.Metrics.Rescued(names.PodIncomplete)
		r.warnPodIncomplete(c)
	}
	return err
}

// announceUnmodified warns of new attributes that nobody takes up, and returns when to look again.
func (r *Router) announceUnmodified(c *model.Claim) time.Duration {
	if !c.Needs.Overlaps(model.Modify) || c.ModifyBegun {
		return 0
	}
	pv := r.View.Volumes.Get(c.Volume)
	if pv == nil || pv.Driver != r.View.Driver {
		return 0
	}
	node := r.View.Owner(pv).Node
	h := r.View.Heartbeat(node)
	nodeMayModify := h == nil || h.Unrouted || h.Serves.Overlaps(model.Modify)
	if nodeMayModify && !pv.EveryNode {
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
	if h == nil {
		return nil
	}
	needed := c.Needs.Overlaps(h.Serves)
	if c.Route == "" && !needed {
		return nil
	}
	if needed && pv.Route != names.Route(home) {
		routed, err := r.Writer.RouteVolume(ctx, pv, names.Route(home))
		if err != nil {
			return err
		}
		if !routed {
			r.claims.AddAfter(c.Key(), recheck)
		}
	}
	return r.setRoute(ctx, c, names.Route(home))
}
