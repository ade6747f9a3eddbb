package relocate

import (
	"context"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// sendElsewhere gives a clone whose selected node has no room to one that has, with the rest of its gang.
// The scheduler would only choose the same node again.
func (r *Relocator) sendElsewhere(ctx context.Context, c *model.Claim) (sent bool, err error) {
	gang, pods := []*model.Claim{c}, r.View.Users(c)
	if len(pods) == 1 {
		gang = r.View.Siblings(c, pods[0])
	}
	request := r.View.Request(gang, pods, nil)
	running := &state.RunningPods{API: r.Live.API}
	var candidates []placement.Candidate
	for _, node := range r.View.Nodes.List() {
		candidate := r.View.Candidate(node)
		candidate.Assumed = r.View.Assumed.On(node.Name)
		if node.Name == c.Selected && placement.Filter(request, candidate).Reason == placement.None {
			return false, nil // The trouble is with the source.
		}
		candidates = append(candidates, candidate)
	}
	choice, err := state.ChooseChecked(ctx, running, func(check func(state.Choice) bool) state.Choice {
		choice := state.Choice{Batch: state.Batch{Pods: pods}}
		request.Neighbours = r.View.Neighbours(running, state.NotPlaced)
		choice.Node, choice.Statuses = placement.Choose(request, candidates)
		check(choice)
		return choice
	})
	if err != nil || choice.Node == "" {
		return false, err
	}
	for _, member := range gang {
		if _, err := r.Writer.Assign(ctx, member, choice.Node, state.Names(gang)); err != nil {
			return false, err
		}
	}
	return true, nil
}
