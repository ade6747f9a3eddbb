package diagnosis

import (
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// Colocated returns the claims and pods that must share a pending claim's node.
func (q Case) Colocated() (claims []*model.Claim, pods []*model.Pod) {
	c := q.Claim
	switch {
	case q.unplaced():
		batch := q.Batch(c, false, state.NotPlaced)
		return batch.Unplaced, batch.Pods
	case c.EveryNode:
		return []*model.Claim{c}, nil
	case q.Pod == nil:
		return []*model.Claim{c}, q.Users(c)
	}
	return q.Siblings(c, q.Pod), append(slices.DeleteFunc(q.Users(c), func(user *model.Pod) bool { return slices.Contains(user.Claims, c.Name) }), q.Pod)
}

// Choice returns the node that the claim or its pod could go to, with every node's verdict. It goes by the
// running pods that have been read, so a caller that can read more does so until the choice stands.
func (q Case) Choice() state.Choice {
	c := q.Claim
	if c.Volume == "" && q.unplaced() {
		nothing := func(string) placement.Assumed { return placement.Assumed{} }
		return q.Choose(c, state.Chooser{Sources: q.Copied, Running: q.Running, Placed: state.NotPlaced, Assumed: nothing})
	}
	var choice state.Choice
	switch {
	case c.Volume == "":
		claims, pods := q.Colocated()
		choice.Request = q.Request(claims, pods, q.Copied)
	case q.Pod != nil && q.Pod.Node == "" && q.NodeOf(c) != "":
		choice.Request = q.Request(nil, []*model.Pod{q.Pod}, nil)
		choice.Request.Among = []string{q.NodeOf(c)}
	default:
		return choice
	}
	// Where only one node can serve, what runs there counts too. Pods that merely wait for it do not, or two would hold each other up.
	if len(choice.Request.Sources)+len(choice.Request.Volumes) > 0 {
		choice.Pods = choice.Request.Pods
		choice.Request.Neighbours = slices.DeleteFunc(q.Neighbours(q.Running, state.NotPlaced), func(n placement.Neighbour) bool { return n.Pod.Node == "" })
	}
	var candidates []placement.Candidate
	for _, node := range q.SortedNodes() {
		candidates = append(candidates, q.Candidate(node))
	}
	choice.Node, choice.Statuses = placement.Choose(choice.Request, candidates)
	return choice
}
