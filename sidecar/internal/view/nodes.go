package view

import (
	"fmt"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/write"
)

// Heartbeat returns a node's last heartbeat, or nil if it never sent one.
func (v *View) Heartbeat(node string) *model.Heartbeat { return v.heartbeatOf.Any(node) }

// Service says how the driver is served on a node.
func (v *View) Service(node string) placement.Service {
	h := v.Heartbeat(node)
	switch {
	case v.Nodes.Get(node) == nil:
		return placement.NoNode
	case h == nil && v.Registrations.Get(node) != nil:
		return placement.Foreign
	case h == nil:
		return placement.NoDriver
	case h.State == model.Stopped:
		return placement.Stopped
	case v.LifeLeft(h) <= 0:
		return placement.Silent
	case h.State == model.Failing:
		return placement.Failing
	case h.State != model.Ready:
		return placement.DriverAway
	}
	return placement.Serving
}

// Candidate returns what placement needs to know about a node.
func (v *View) Candidate(node *model.Node) placement.Candidate {
	c := placement.Candidate{Node: node, Service: v.Service(node.Name)}
	if h := v.Heartbeat(node.Name); h != nil {
		c.Report = h.Report
	}
	if r := v.Registrations.Get(node.Name); r != nil {
		c.Drivers = r.Drivers
	}
	return c
}

// LabelsOn returns the driver's labels on a node, each mapped to nil as in a patch that removes them.
func (v *View) LabelsOn(node *model.Node) write.Fields {
	ours := []string{names.ReadyLabel(v.Driver)}
	for _, class := range v.OwnClasses() {
		ours = append(ours, names.ClassLabel(class.Name))
	}
	found := write.Fields{}
	for _, key := range ours {
		if _, set := node.Labels[key]; set {
			found[key] = nil
		}
	}
	return found
}

// Twin returns the first by name of the other nodes whose driver reports the same topology as h's, or "".
func (v *View) Twin(h *model.Heartbeat) (first string) {
	for _, other := range v.inSegment.Get(h.Segment.String()) {
		if other.Node != h.Node && (first == "" || other.Node < first) && v.Nodes.Get(other.Node) != nil {
			first = other.Node
		}
	}
	return first
}

// Home returns the existing node that holds an ordinary volume, or "". That is
// its creator or, if the disk has moved to a new name, the only node that its
// affinity admits.
func (v *View) Home(pv *model.Volume) string {
	admits := v.Admitter(pv.Affinity)
	if creator := v.Nodes.Get(pv.Creator); creator != nil && admits(creator) {
		return pv.Creator
	}
	if pv.Affinity == "" {
		return ""
	}
	admitted := slices.DeleteFunc(v.Nodes.List(), func(node *model.Node) bool { return !admits(node) })
	if len(admitted) != 1 {
		return ""
	}
	return admitted[0].Name
}

// Admitter returns a function that reports whether an affinity admits a node,
// or will once kubelet has labelled the node with its driver's topology.
func (v *View) Admitter(affinity model.Affinity) func(*model.Node) bool {
	cached, found := v.matchers.Get(affinity)
	if !found {
		cached = affinity.Matcher()
		v.matchers.Add(affinity, cached)
	}
	matches := cached.(func(string, map[string]string) bool)
	return func(node *model.Node) bool {
		if matches(node.Name, node.Labels) {
			return true
		}
		h := v.Heartbeat(node.Name)
		return h != nil && !h.Segment.Within(node.Labels) && matches(node.Name, h.Segment.Over(node.Labels))
	}
}

// Findings completes a node's audit with the PVs that are not routed to it.
func (v *View) Findings(h *model.Heartbeat) (found findings.Findings) {
	if h.Audit == nil {
		return found
	}
	for _, name := range h.Audit.Missing {
		if pv := v.Volumes.Get(name); pv != nil {
			found.Missing = append(found.Missing, pv)
		}
	}
	unmatched := sets.New(h.Audit.Unmatched...)
	orphans := unmatched.Clone()
	for _, pv := range v.VolumesAt.Get(h.Node) {
		orphans.Delete(pv.Handle)
		if pv.Route == "" && !h.Unrouted && !h.Audit.Partial && !pv.Released && !unmatched.Has(pv.Handle) && v.Home(pv) == h.Node {
			found.Missing = append(found.Missing, pv)
		}
	}
	if node := v.Nodes.Get(h.Node); node != nil && orphans.Len() > 0 {
		for _, pv := range v.strayVolumes(h) {
			if orphans.Has(pv.Handle) && v.Admitter(pv.Affinity)(node) {
				orphans.Delete(pv.Handle)
			}
		}
	}
	found.Orphans = sets.List(orphans)
	return found
}

// strayVolumes returns the PVs that h's node did not create but may hold: those
// written by hand, under an earlier node name, or by a node in the same segment.
func (v *View) strayVolumes(h *model.Heartbeat) []*model.Volume {
	strays := v.placeless.Get(Nowhere)
	for _, place := range v.VolumesAt.Terms() {
		other := v.Heartbeat(place)
		if place != h.Node && (other == nil || maps.Equal(other.Segment, h.Segment) || v.Nodes.Get(place) == nil) {
			strays = append(strays, v.VolumesAt.Get(place)...)
		}
	}
	return strays
}

// TwinWarning says what is wrong with two nodes reporting one topology.
func TwinWarning(h *model.Heartbeat, twin string) string {
	return fmt.Sprintf("Nodes %s and %s both report the topology %s, so the scheduler cannot tell their capacity or their volumes apart. "+
		"Have the driver report a key whose value is unique to each node.", h.Node, twin, h.Segment)
}
