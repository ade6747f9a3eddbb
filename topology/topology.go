// Package topology relates three things that are easy to confuse: the segment
// that a CSI driver reports, the labels of a Node, and the selectors in a
// StorageClass or PersistentVolume. It does no I/O.
package topology

import (
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// A Segment is a driver's own description of where a node is, as returned by
// NodeGetInfo. It is empty for a driver without topology.
type Segment map[string]string

// String returns the segment as a label selector, with its keys sorted.
func (s Segment) String() string { return labels.Set(s).String() }

// Within reports whether other has every key of s, with the same value.
func (s Segment) Within(other map[string]string) bool {
	return labels.ValidatedSetSelector(s).Matches(labels.Set(other))
}

// Over returns a node's labels with the segment laid over them. Kubelet copies
// the segment to the Node only once the driver has registered.
func (s Segment) Over(nodeLabels map[string]string) map[string]string {
	if s.Within(nodeLabels) {
		return nodeLabels
	}
	return labels.Merge(nodeLabels, labels.Set(s))
}

// Allows reports whether a class's allowedTopologies admit a node with these
// labels. A class without terms admits every node.
func Allows(allowed []corev1.TopologySelectorTerm, nodeLabels map[string]string) bool {
	return len(allowed) == 0 || slices.ContainsFunc(allowed, func(term corev1.TopologySelectorTerm) bool {
		for _, expr := range term.MatchLabelExpressions {
			if value, ok := nodeLabels[expr.Key]; !ok || !slices.Contains(expr.Values, value) {
				return false
			}
		}
		return len(term.MatchLabelExpressions) > 0
	})
}

// Names reports whether allowedTopologies mention the label key.
func Names(allowed []corev1.TopologySelectorTerm, key string) bool {
	for _, term := range allowed {
		for _, expr := range term.MatchLabelExpressions {
			if expr.Key == key {
				return true
			}
		}
	}
	return false
}

// Requirement returns the accessibility requirement of a CreateVolume call on
// the node with segment own. It holds only keys that the driver reported:
// other labels in allowed choose nodes and mean nothing to the driver.
//
// Unless strict is set, every allowed segment is requisite, and the first one
// that covers this node is the most preferred.
func Requirement(own Segment, allowed []corev1.TopologySelectorTerm, strict bool) *csi.TopologyRequirement {
	var segments []Segment
	if !strict {
		segments = flatten(allowed, own)
	}
	first := slices.IndexFunc(segments, func(s Segment) bool { return s.Within(own) })
	if first < 0 {
		segments = []Segment{own}
		first = 0
	}
	return &csi.TopologyRequirement{
		Requisite: toCSI(segments),
		Preferred: toCSI(slices.Concat(segments[first:], segments[:first])),
	}
}

// flatten expands terms to the sorted, distinct segments that they stand for,
// restricted to the keys of own.
func flatten(terms []corev1.TopologySelectorTerm, own Segment) []Segment {
	distinct := map[string]Segment{}
	for _, term := range terms {
		for _, segment := range expand(term, own) {
			if len(segment) == 0 {
				segment = own
			}
			distinct[segment.String()] = segment
		}
	}
	var sorted []Segment
	for _, key := range slices.Sorted(maps.Keys(distinct)) {
		sorted = append(sorted, distinct[key])
	}
	return sorted
}

func expand(term corev1.TopologySelectorTerm, own Segment) []Segment {
	segments := []Segment{{}}
	for _, expr := range term.MatchLabelExpressions {
		if _, reported := own[expr.Key]; !reported {
			continue
		}
		var product []Segment
		for _, segment := range segments {
			for _, value := range expr.Values {
				next := maps.Clone(segment)
				next[expr.Key] = value
				product = append(product, next)
			}
		}
		segments = product
	}
	return segments
}

func toCSI(segments []Segment) []*csi.Topology {
	topologies := make([]*csi.Topology, len(segments))
	for i, segment := range segments {
		topologies[i] = &csi.Topology{Segments: segment}
	}
	return topologies
}
