package state

import (
	"cmp"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

func (v *View) ownerNode(node *model.Node) owner.Node {
	if h := v.Heartbeat(node.Name); h != nil {
		return owner.Node{Name: node.Name, Labels: h.Segment.Over(node.Labels)}
	}
	return owner.Node{Name: node.Name, Labels: node.Labels}
}

// Owner says which node holds a PV's volume, by the PV and by what the nodes report.
func (v *View) Owner(pv *model.Volume) owner.Owner { return v.Owners()(pv) }

// Owners returns Owner for many PVs at one moment. It does the work that a node's PVs share only once.
func (v *View) Owners() func(*model.Volume) owner.Owner {
	type place struct {
		creator  string
		affinity model.Affinity
	}
	type answer struct {
		owner.Owner
		probable []string
	}
	var known map[place]answer
	return func(pv *model.Volume) owner.Owner {
		at := place{pv.Creator, pv.Affinity}
		a, found := known[at]
		if !found || pv.EveryNode {
			a.Owner = v.OwnerByPV(pv)
			withCreator := a.Status == owner.Held && !a.Inherited
			if pv.EveryNode || withCreator {
				return a.Owner
			}
			a.probable = v.probablyOn(pv)
			if known == nil {
				known = map[place]answer{}
			}
			known[at] = a
		}
		seen := sets.New(a.probable...)
		for _, h := range v.reporting.Get(pv.Handle) {
			seen.Insert(h.Node)
		}
		return a.SeenOn(slices.DeleteFunc(sets.List(seen), func(node string) bool { return v.Nodes.Get(node) == nil }))
	}
}

// OwnerByPV is Owner without what the nodes report.
func (v *View) OwnerByPV(pv *model.Volume) owner.Owner {
	var creator *owner.Node
	if node := v.Nodes.Get(pv.Creator); node != nil {
		creator = new(v.ownerNode(node))
	}
	return owner.Of(pv, creator, func() (nodes []owner.Node) {
		for _, node := range v.Nodes.List() {
			nodes = append(nodes, v.ownerNode(node))
		}
		return nodes
	})
}

// probablyOn returns the nodes that have more stray volumes than a heartbeat can list,
// among them some from the same place as pv's. A disk moves with all that is on it.
func (v *View) probablyOn(pv *model.Volume) (nodes []string) {
	for _, h := range v.overflowing.Get(Nowhere) {
		unmatchedIDs := sets.New(h.CurrentIDs()...)
		reported := func(other *model.Volume) bool { return unmatchedIDs.Has(other.Handle) }
		wasCreator := h.Unclaimed != nil && slices.Contains(h.Unclaimed.Nodes, pv.Creator)
		if wasCreator || slices.ContainsFunc(v.VolumesAt.Get(v.Origin(pv)), reported) {
			nodes = append(nodes, h.Node)
		}
	}
	return nodes
}

// Overflows reports whether a node has stray volumes that its heartbeat does not list.
func Overflows(h *model.Heartbeat) bool {
	auditCut := h.Audit != nil && h.Audit.Partial && len(h.Audit.Unmatched) > 0
	unclaimedCut := h.Unclaimed != nil && h.Unclaimed.Count > len(h.Unclaimed.IDs)
	return auditCut || unclaimedCut
}

// WithoutNode returns, by origin, the PVs that no node holds because theirs does not exist.
func (v *View) WithoutNode() map[string][]*model.Volume {
	withoutNode := map[string][]*model.Volume{}
	ownerOf := v.Owners()
	for _, origin := range v.VolumesAt.Terms() {
		if v.Nodes.Get(origin) != nil {
			continue
		}
		for _, pv := range v.VolumesAt.Get(origin) {
			if ownerOf(pv).Status != owner.Held {
				withoutNode[origin] = append(withoutNode[origin], pv)
			}
		}
	}
	return withoutNode
}

// Findings completes what a node reports with the PVs that are not routed to it.
func (v *View) Findings(h *model.Heartbeat) (found findings.Findings) {
	audit := ptr.Deref(h.Audit, model.Audit{Partial: true})
	ownerOf := v.Owners()
	for _, name := range audit.Missing {
		if pv := v.Volumes.Get(name); pv != nil {
			found.Missing = append(found.Missing, pv)
		}
	}
	unmatchedIDs := sets.New(h.UnmatchedIDs()...)
	// A full audit lists the volume of each PV that the node does not see as unmatched.
	fullAudit := !h.Unrouted && !audit.Partial
	for _, pv := range v.VolumesAt.Get(h.Node) {
		shouldBeListed := fullAudit && pv.Route == "" && !pv.Released
		if shouldBeListed && !unmatchedIDs.Has(pv.Handle) && ownerOf(pv).Node == h.Node {
			found.Missing = append(found.Missing, pv)
		}
	}
	if unmatchedIDs.Len() > 0 {
		for _, pv := range v.mayBeOn(h) {
			found.Match(h.Node, pv, ownerOf(pv), unmatchedIDs)
		}
	}
	slices.SortFunc(found.Displaced, func(a, b *model.Volume) int { return cmp.Compare(a.Name, b.Name) })
	found.Orphans = sets.List(unmatchedIDs)
	return found
}

// mayBeOn returns the PVs whose volumes h's node could have: its own, and those
// written by hand, under an earlier node name, or by a node in the same segment.
func (v *View) mayBeOn(h *model.Heartbeat) []*model.Volume {
	pvs := v.withoutOrigin.Get(Nowhere)
	for _, origin := range v.VolumesAt.Terms() {
		other := v.Heartbeat(origin)
		some := v.VolumesAt.Any(origin)
		mayBeSamePlace := other == nil || maps.Equal(other.Segment, h.Segment)
		if mayBeSamePlace || (some != nil && v.OwnerByPV(some).Node != origin) {
			pvs = append(pvs, v.VolumesAt.Get(origin)...)
		}
	}
	return pvs
}

// OnlyVolumeWith returns the driver's PV with a volume ID, or nil if there is none or several. It looks at every PV.
func (v *View) OnlyVolumeWith(id string) *model.Volume {
	found := slices.DeleteFunc(v.Volumes.List(), func(pv *model.Volume) bool { return pv.Driver != v.Driver || pv.Handle != id })
	if len(found) != 1 {
		return nil
	}
	return found[0]
}

// UsersClaim returns the key of the claim whose data a PV has. A move's own PV and a detached one name another.
func (v *View) UsersClaim(pv *model.Volume) string {
	if c := v.replacing.Any(pv.Lineage()); c != nil {
		return c.Key()
	}
	return cmp.Or(v.Volumes.Get(pv.StandsFor()), pv).Claim
}
