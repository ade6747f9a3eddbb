package route

import (
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A pod's claims are selected, routed and bound one by one. They are queued for each other's sake only
// when their gang becomes complete or first falls apart, so a pod costs syncs in proportion to its claims.

// bearsOnSiblings reports whether a change of a claim can change the gang of another.
func bearsOnSiblings(old, current *model.Claim) bool {
	if !old.Pending() {
		return false
	}
	if !old.StillPendingAs(current) {
		return true
	}
	return current.Selected != old.Selected || current.Class != old.Class || current.Ordinary() != old.Ordinary()
}

// wakeGang queues the gang that a claim was recorded in, if that claim is the first to leave it.
func (r *Router) wakeGang(old *model.Claim) {
	var stayed []*model.Claim
	for _, name := range old.Gang {
		if member := r.View.Claims.Get(cache.Key(old.Namespace, name)); member != nil && member.Selected == old.Selected {
			stayed = append(stayed, member)
		}
	}
	if len(stayed) != len(old.Gang)-1 {
		return
	}
	for _, member := range stayed {
		r.queueIfSelected(member)
	}
}

// wakeSiblings queues those of a pod's claims that can go on after the change of one.
func (r *Router) wakeSiblings(pod *model.Pod, old, current *model.Claim) {
	schedulerAtWork := old.Selected == "" && current != nil && current.Selected != ""
	asSource := model.Source{Kind: model.FromClaim, Namespace: old.Namespace, Name: old.Name}
	for _, sibling := range r.View.Mounted(pod) {
		if schedulerAtWork && sibling.Selected == current.Selected {
			r.incomplete.Delete(sibling.UID)
		}
		if sibling.Source != nil && *sibling.Source == asSource {
			r.queueIfSelected(sibling)
		}
	}

	bound := current != nil && current.Volume != ""
	for _, immediate := range []bool{true, false} {
		round := r.View.NextRound(pod, immediate)
		if slices.ContainsFunc(round, func(c *model.Claim) bool { return c.Selected != round[0].Selected }) {
			continue
		}
		for _, sibling := range round {
			if !bound || sibling.Route == "" { // A claim that binds stays in its gang.
				r.queueIfSelected(sibling)
			}
		}
	}
}
