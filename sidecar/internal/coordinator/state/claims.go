package state

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// colocationKey returns the term under which claims are colocated by group or, lacking one, by owner.
func colocationKey(c *model.Claim) string {
	if c.Group != "" {
		return cache.Key(c.Namespace, c.Group)
	}
	return When(c.Owner != "", c.Namespace+" "+string(c.Owner))
}

// Mounted returns those of a pod's claims that exist.
func (v *View) Mounted(pod *model.Pod) (claims []*model.Claim) {
	for _, key := range pod.ClaimKeys() {
		if c := v.Claims.Get(key); c != nil {
			claims = append(claims, c)
		}
	}
	return claims
}

// wants reports whether a claim is to get an ordinary volume from the driver,
// even if Kubernetes has not asked for it yet.
func (v *View) wants(c *model.Claim) bool {
	return c.Pending() && c.Ordinary() && v.Class(c.Class) != nil
}

// Immediate reports whether a claim's class is the driver's, and binds without a pod.
func (v *View) Immediate(c *model.Claim) bool {
	class := v.Class(c.Class)
	return class != nil && class.Immediate()
}

// Siblings returns the claims of a pod that are made in the same round as c, with c.
// Immediate claims come before the others, and a clone comes after its source.
func (v *View) Siblings(c *model.Claim, pod *model.Pod) []*model.Claim {
	siblings := v.NextRound(pod, v.Immediate(c))
	if !slices.ContainsFunc(siblings, func(sibling *model.Claim) bool { return sibling.UID == c.UID }) {
		return []*model.Claim{c}
	}
	return siblings
}

// NextRound returns the claims of a pod that are made together next, of those that are Immediate or of the others.
func (v *View) NextRound(pod *model.Pod, immediate bool) []*model.Claim {
	return firstRound(slices.DeleteFunc(v.Mounted(pod), func(c *model.Claim) bool {
		return !v.wants(c) || v.Immediate(c) != immediate
	}))
}

// firstRound returns the pending claims that are not clones of one another.
func firstRound(pending []*model.Claim) []*model.Claim {
	keys := sets.New[string]()
	for _, c := range pending {
		keys.Insert(c.Key())
	}
	return slices.DeleteFunc(slices.Clone(pending), func(c *model.Claim) bool {
		return c.Source != nil && c.Source.Kind == model.FromClaim && keys.Has(cache.Key(c.Source.Namespace, c.Source.Name))
	})
}

// Names returns the value of Claim.Gang for these claims: nil for fewer than two.
func Names(gang []*model.Claim) []string {
	distinct := sets.New[string]()
	for _, c := range gang {
		distinct.Insert(c.Name)
	}
	if distinct.Len() < 2 {
		return nil
	}
	return sets.List(distinct)
}

// colocatedWith returns the driver's ordinary claims that share a node with c, through any
// chain of pods, groups and, if byOwner, owners, with c first. It also returns their pods.
func (v *View) colocatedWith(c *model.Claim, byOwner bool) (claims []*model.Claim, pods []*model.Pod) {
	claims = []*model.Claim{c}
	seenClaims := sets.New(c.Key())
	seenTies := sets.New[string]()
	seenPods := sets.New[types.UID]()
	join := func(others []*model.Claim) {
		for _, other := range others {
			// Anyone can name a claim like a populator's helper. So it follows the claims of its target's pod, but does not take them along.
			mayJoin := other.Namespace == c.Namespace || v.NodeOf(other) != ""
			if mayJoin && v.local(other) && !seenClaims.Has(other.Key()) {
				seenClaims.Insert(other.Key())
				claims = append(claims, other)
			}
		}
	}
	for i := 0; i < len(claims); i++ { // It grows as claims join.
		tie := colocationKey(claims[i])
		tied := tie != "" && (byOwner || claims[i].Group != "")
		if tied && !seenTies.Has(tie) {
			seenTies.Insert(tie)
			join(v.claimsColocated.Get(tie))
		}
		for _, pod := range v.Users(claims[i]) {
			if !seenPods.Has(pod.UID) {
				seenPods.Insert(pod.UID)
				pods = append(pods, pod)
				join(v.Mounted(pod))
			}
		}
	}
	return claims, pods
}

// HasHelperOn reports whether any claim that passes for c's helper selects a node.
func (v *View) HasHelperOn(c *model.Claim, node string) bool {
	return slices.ContainsFunc(v.helpers.Get(string(c.UID)), func(helper *model.Claim) bool { return helper.Selected == node })
}

// Group returns the claims that are annotated with c's group, if it has one.
func (v *View) Group(c *model.Claim) []*model.Claim {
	return v.claimsColocated.Get(When(c.Group != "", colocationKey(c)))
}

// Owned returns the claims that have c's owner, unless c has a group.
func (v *View) Owned(c *model.Claim) []*model.Claim {
	return v.claimsColocated.Get(When(c.Group == "", colocationKey(c)))
}

// DriverOf returns the CSI driver that has or will make a claim's volume, or "".
func (v *View) DriverOf(c *model.Claim) string {
	if pv := v.Volumes.Get(c.Volume); pv != nil {
		return pv.Driver
	}
	if class := v.Classes.Get(c.Class); class != nil {
		return class.Provisioner
	}
	return ""
}

// Movable reports whether the coordinator and the claim's class both allow a move.
func (v *View) Movable(c *model.Claim) bool {
	class := v.Class(c.Class)
	return v.Moves && class != nil && class.AllowsMoves
}

// MayLeaveSources reports whether the clones and restores among claims can all be made at their sources, and then moved.
func (v *View) MayLeaveSources(claims []*model.Claim) bool {
	return !slices.ContainsFunc(claims, func(c *model.Claim) bool { return c.Source != nil && !v.Movable(c) })
}

// local reports whether a claim has or will get a volume of the driver on one node.
func (v *View) local(c *model.Claim) bool {
	if pv := v.Volumes.Get(c.Volume); pv != nil {
		return v.Origin(pv) != "" && !c.Terminating
	}
	return !c.Terminating && !c.EveryNode && v.Class(c.Class) != nil
}

// NodeOf returns the existing node that has or is making a claim's volume, or "".
func (v *View) NodeOf(c *model.Claim) string {
	if pv := v.Volumes.Get(c.Volume); pv != nil {
		return v.Owner(pv).Node
	}
	if v.Nodes.Get(c.Selected) == nil {
		return ""
	}
	return c.Selected
}

// Request describes claims that are to be made on one node for these pods.
func (v *View) Request(claims []*model.Claim, pods []*model.Pod, sources []placement.Source) placement.Request {
	r := placement.Request{Pods: pods, Sources: sources}
	for _, c := range claims {
		if class := v.Class(c.Class); class != nil {
			r.Needs = append(r.Needs, placement.Need{Class: class, Bytes: c.Bytes})
			r.FailedOn = append(r.FailedOn, c.FailedOn...)
		}
	}
	for _, pod := range pods {
		for _, c := range v.Mounted(pod) {
			v.confine(&r, c)
		}
	}
	return r
}

// confine adds to a request what a claim of one of its pods asks of the node, by its PV or as another driver's.
func (v *View) confine(r *placement.Request, c *model.Claim) {
	pv := v.Volumes.Get(c.Volume)
	// Until a move has made the PV again, nobody knows on which of its two nodes that will be.
	if c.Volume != "" && c.Move().Status.Phase.UnderWay() && (pv == nil || pv.BeingReplaced()) {
		r.Volumes = append(r.Volumes, placement.Volume{Name: c.Volume, Admits: func(*model.Node) bool { return false }})
		return
	}
	if pv != nil && pv.Affinity != "" {
		r.Volumes = append(r.Volumes, placement.Volume{Name: pv.Name, Admits: v.Admitter(pv.Affinity)})
		return
	}
	class := v.Classes.Get(c.Class)
	ofOtherDriver := class != nil && class.Provisioner != v.Driver
	if !ofOtherDriver || !c.Pending() || c.EveryNode {
		return
	}
	switch {
	case v.Nodes.Get(c.Selected) != nil:
		r.Volumes = append(r.Volumes, placement.Volume{Name: c.Name, Admits: func(node *model.Node) bool { return node.Name == c.Selected }})
	case v.AlsoServes(class.Provisioner):
		r.Others = append(r.Others, class)
	}
}

// AlsoServes reports whether csi-node-provisioner runs for another driver.
func (v *View) AlsoServes(driver string) bool { return v.nodesReady.Count(driver) > 0 }
