package route

import (
	"context"
	"slices"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// blockedRecheck is the pace for a claim whose source's node cannot take it.
const blockedRecheck = 5 * time.Second

// followSource assigns a gang to the node that holds its source. It reports held
// if c must not be routed to the node that is selected now.
func (r *Router) followSource(ctx context.Context, c *model.Claim, gang []*model.Claim, pods []*model.Pod) (again time.Duration, held bool, err error) {
	sources, err := r.View.Sources(ctx, r.Sources, gang)
	switch {
	case err != nil && c.Route == names.Route(c.Selected):
		return blockedRecheck, false, nil // The node has it, and may be copying already.
	case err != nil:
		r.warnWaitingForSource(c, err)
		return recheck, true, nil
	}
	elsewhere := slices.IndexFunc(sources, func(s placement.Source) bool { return s.Node != c.Selected })
	if elsewhere < 0 {
		return 0, false, nil
	}

	source := sources[elsewhere]
	if r.View.Moves && slices.ContainsFunc(gang, func(member *model.Claim) bool { return member.Move().Status.Phase.UnderWay() }) {
		return blockedRecheck, true, r.askForMove(ctx, c, sources)
	}
	pods = append(pods, r.ganglessPods(gang)...)
	obstacle, err := r.obstacle(ctx, source.Node, r.View.Request(gang, pods, sources))
	if err != nil {
		return 0, true, err
	}
	podCannotFollow := obstacle.Reason != placement.None && !obstacle.Reason.AboutStorage()
	if podCannotFollow && r.View.MayLeaveSources(gang) {
		return blockedRecheck, true, r.askForMove(ctx, c, sources)
	}
	if obstacle.Reason != placement.None {
		if r.Events.First(c.Subject(), "blocked at "+source.Node) {
			r.warnSourceUnreachable(c, source.Source, source.Node, obstacle.String())
		}
		return blockedRecheck, true, nil
	}
	again, err = r.assignToSource(ctx, c, gang, source)
	return again, true, err
}

// ganglessPods returns the other pods that need a gang's volumes: gated ones, those with a nodeName, and those of a populator's target.
func (r *Router) ganglessPods(gang []*model.Claim) (pods []*model.Pod) {
	for _, member := range gang {
		for _, pod := range r.View.Users(member) {
			if !pod.Schedulable() || !slices.Contains(pod.Claims, member.Name) {
				pods = append(pods, pod)
			}
		}
	}
	return pods
}

// catchUp is followSource for a claim that its gang has left behind.
func (r *Router) catchUp(ctx context.Context, c *model.Claim) (again time.Duration, held bool, err error) {
	gang, pods := r.leftBehind(c)
	if gang == nil {
		return 0, false, nil
	}
	return r.followSource(ctx, c, gang, pods)
}

// leftBehind returns c's gang and its pod, if some of the gang have been reassigned and the write to c did not land.
func (r *Router) leftBehind(c *model.Claim) (gang []*model.Claim, pods []*model.Pod) {
	for _, pod := range r.View.PodsOf(c) {
		gang := r.View.Siblings(c, pod)
		reassigned := func(sibling *model.Claim) bool {
			return sibling.Selected != c.Selected && slices.Contains(sibling.Gang, c.Name)
		}
		unselected := func(sibling *model.Claim) bool { return sibling.Selected == "" }
		if slices.ContainsFunc(gang, reassigned) && !slices.ContainsFunc(gang, unselected) {
			return gang, []*model.Pod{pod}
		}
	}
	return nil, nil
}

// askForMove has a clone or restore made at its source and moved to its selected node, if the two differ.
func (r *Router) askForMove(ctx context.Context, c *model.Claim, sources []placement.Source) error {
	away := slices.ContainsFunc(sources, func(s placement.Source) bool {
		return c.Source != nil && s.Source == *c.Source && s.Node != c.Selected
	})
	if !away || c.Move().Status.To == c.Selected {
		return r.setRoute(ctx, c, "")
	}
	_, err := r.Writer.QueueMove(ctx, c)
	return err
}

// obstacle says whether the request can be served on a node.
func (r *Router) obstacle(ctx context.Context, name string, request placement.Request) (placement.Status, error) {
	node := r.View.Nodes.Get(name)
	if node == nil {
		return placement.Status{Reason: placement.Unserved, Subject: string(placement.NoNode)}, nil
	}
	status := placement.Filter(request, r.View.Candidate(node))
	if status.Reason != placement.None {
		return status, nil
	}
	neighbours, err := r.View.RunningNeighbours(ctx, r.running, request.Pods, name)
	if err != nil {
		return status, err
	}
	request.Neighbours = neighbours
	return placement.Filter(request, r.View.Candidate(node)), nil
}

// assignToSource takes the whole gang, lest a sibling be made on the node that its source has left.
func (r *Router) assignToSource(ctx context.Context, c *model.Claim, gang []*model.Claim, source placement.Source) (time.Duration, error) {
	if err := r.reassignments.Check(c.UID); err != nil {
		return 0, err
	}
	members := state.Names(gang)
	var postponed error
	for _, member := range gang {
		if member.Selected == source.Node {
			continue
		}
		assigned, err := r.Writer.AssignToSource(ctx, member, source.Source, source.Node, members)
		if loop.Postponed(err) > 0 {
			postponed = err // The standby's waits for all of them run side by side.
		} else if err != nil {
			return 0, err
		}
		target := r.View.Target(member)
		follows := target != nil && target.Namespace == member.Namespace && target.Selected == member.Selected
		if assigned && follows {
			if _, err := r.Writer.AssignToSource(ctx, target, source.Source, source.Node, nil); err != nil {
				return 0, err
			}
		}
	}
	return recheck, postponed
}
