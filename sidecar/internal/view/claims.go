package view

import (
	"cmp"
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/mirror"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/source"
)

// tie returns the term under which claims are tied by group or, lacking one, by owner.
func tie(c *model.Claim) string {
	if c.Group != "" {
		return mirror.Key(c.Namespace, c.Group)
	}
	return string(c.Owner)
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

// Mates returns the claims of a pod that are made in the same round as c, with c.
// Immediate claims come before the others, and a clone comes after its source.
func (v *View) Mates(c *model.Claim, pod *model.Pod) []*model.Claim {
	mates := slices.DeleteFunc(v.Mounted(pod), func(mate *model.Claim) bool {
		return !v.wants(mate) || v.Immediate(mate) != v.Immediate(c)
	})
	mates = firstRound(mates)
	if !slices.ContainsFunc(mates, func(mate *model.Claim) bool { return mate.UID == c.UID }) {
		return []*model.Claim{c}
	}
	return mates
}

// firstRound returns the pending claims that are not clones of one another.
func firstRound(pending []*model.Claim) []*model.Claim {
	keys := sets.New[string]()
	for _, c := range pending {
		keys.Insert(c.Key())
	}
	return slices.DeleteFunc(slices.Clone(pending), func(c *model.Claim) bool {
		return c.Source != nil && c.Source.Kind == model.FromClaim && keys.Has(mirror.Key(c.Source.Namespace, c.Source.Name))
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

// tiedTo returns the driver's ordinary claims that must share a node with c,
// through any chain of pods, owners and groups, with c first. It also returns
// the pods that mount them.
func (v *View) tiedTo(c *model.Claim) (claims []*model.Claim, pods []*model.Pod) {
	seen := sets.New[string]()
	fresh := func(id string) bool {
		defer seen.Insert(id)
		return !seen.Has(id)
	}
	join := func(others []*model.Claim) {
		for _, other := range others {
			if v.local(other) && fresh("claim "+other.Key()) {
				claims = append(claims, other)
			}
		}
	}
	claims = append(claims, c)
	fresh("claim " + c.Key())
	for i := 0; i < len(claims); i++ {
		if term := tie(claims[i]); term != "" && fresh("tie "+term) {
			join(v.claimsTied.Get(term))
		}
		for _, pod := range v.PodsOf(claims[i]) {
			if fresh("pod " + pod.Name) {
				pods = append(pods, pod)
				join(v.Mounted(pod))
			}
		}
	}
	return claims, pods
}

// local reports whether a claim has or will get a volume of the driver on one node.
func (v *View) local(c *model.Claim) bool {
	if pv := v.Volumes.Get(c.Volume); pv != nil {
		return v.Place(pv) != "" && !c.Terminating
	}
	return !c.Terminating && !c.EveryNode && v.Class(c.Class) != nil
}

// NodeOf returns the existing node that has or is making a claim's volume, or "".
func (v *View) NodeOf(c *model.Claim) string {
	if pv := v.Volumes.Get(c.Volume); pv != nil {
		return v.Home(pv)
	}
	if v.Nodes.Get(c.Selected) == nil {
		return ""
	}
	return c.Selected
}

// Sources returns where the claims' sources confine them to. An error says
// which source is not ready.
func (v *View) Sources(ctx context.Context, client source.Client, claims []*model.Claim) (sources []placement.Source, err error) {
	seen := sets.New[model.Source]()
	for _, c := range claims {
		if class := v.Class(c.Class); c.Source == nil || class == nil || class.CopiesBetweenNodes || seen.Has(*c.Source) {
			continue
		}
		seen.Insert(*c.Source)
		data, err := client.Find(ctx, *c.Source)
		if err != nil {
			return nil, err
		}
		if data.PV != nil && !model.IsEveryNode(data.PV) {
			data.Node = cmp.Or(v.Home(model.VolumeOf(data.PV)), data.Node)
		}
		if data.Node != "" {
			sources = append(sources, placement.Source{Source: data.Source, Node: data.Node})
		}
	}
	return sources, nil
}

// Request describes claims that are to be made on one node for these pods.
func (v *View) Request(claims []*model.Claim, pods []*model.Pod, sources []placement.Source) placement.Request {
	r := placement.Request{Pods: pods, Sources: sources}
	for _, c := range claims {
		if class := v.Class(c.Class); class != nil {
			r.Needs = append(r.Needs, placement.Need{Class: class, Bytes: c.Bytes})
		}
	}
	for _, pod := range pods {
		for _, c := range v.Mounted(pod) {
			if pv := v.Volumes.Get(c.Volume); pv != nil && pv.Affinity != "" {
				r.Volumes = append(r.Volumes, placement.Volume{Name: pv.Name, Admits: v.Admitter(pv.Affinity)})
			}
		}
	}
	return r
}

// A Batch is a claim without a node, together with all that must share its node.
type Batch struct {
	// Unplaced are the tied claims that have no node yet, whatever their binding mode.
	Unplaced []*model.Claim
	Pods     []*model.Pod
	// Among are the nodes of the other tied claims, sorted.
	Among []string
}

// Batch gathers an Immediate claim's batch. placed gives the node of a claim
// whose placement the view does not show yet.
func (v *View) Batch(c *model.Claim, placed func(*model.Claim) string) (b Batch) {
	var tied []*model.Claim
	tied, b.Pods = v.tiedTo(c)
	among := sets.New[string]()
	for _, other := range tied {
		if node := cmp.Or(placed(other), v.NodeOf(other)); node != "" {
			among.Insert(node)
		} else if v.wants(other) && other.Selected == "" {
			b.Unplaced = append(b.Unplaced, other)
		}
	}
	if first := firstRound(b.Unplaced); slices.Contains(first, c) {
		b.Unplaced = first
	} else {
		b.Unplaced = []*model.Claim{c}
	}
	b.Among = sets.List(among)
	return b
}
