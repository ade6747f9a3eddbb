package topology

import (
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
)

// Affinity returns the node affinity of a volume that is accessible from the
// given topologies, or nil if they name no place.
func Affinity(accessible []*csi.Topology) *corev1.VolumeNodeAffinity {
	var terms []corev1.NodeSelectorTerm
	for _, topology := range accessible {
		var term corev1.NodeSelectorTerm
		segment := topology.GetSegments()
		for _, key := range slices.Sorted(maps.Keys(segment)) {
			term.MatchExpressions = append(term.MatchExpressions, in(key, segment[key]))
		}
		terms = append(terms, term)
	}
	return affinityOf(terms)
}

// AffinityForAll returns a node affinity that admits every node, present or
// future, that runs the driver and meets allowed. Keys for which skip returns
// true are left out.
func AffinityForAll(own Segment, allowed []corev1.TopologySelectorTerm, skip func(key string) bool) *corev1.VolumeNodeAffinity {
	if len(allowed) == 0 {
		allowed = []corev1.TopologySelectorTerm{{}}
	}
	var terms []corev1.NodeSelectorTerm
	for _, source := range allowed {
		var exprs []corev1.NodeSelectorRequirement
		for _, key := range slices.Sorted(maps.Keys(own)) {
			exprs = append(exprs, corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpExists})
		}
		for _, expr := range source.MatchLabelExpressions {
			if !skip(expr.Key) {
				exprs = append(exprs, in(expr.Key, expr.Values...))
			}
		}
		if len(exprs) == 0 {
			return nil // This term alone admits every node.
		}
		terms = append(terms, corev1.NodeSelectorTerm{MatchExpressions: exprs})
	}
	return affinityOf(terms)
}

// Matcher returns a function that reports whether a volume's affinity lets it be used on the
// node with a name and labels. A nil affinity admits every node.
func Matcher(affinity *corev1.VolumeNodeAffinity) func(name string, nodeLabels map[string]string) bool {
	if affinity == nil || affinity.Required == nil {
		return func(string, map[string]string) bool { return true }
	}
	selector := nodeaffinity.NewLazyErrorNodeSelector(affinity.Required)
	return func(name string, nodeLabels map[string]string) bool {
		// A term that does not parse matches nothing, as in the scheduler.
		ok, _ := selector.Match(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: nodeLabels}})
		return ok
	}
}

func in(key string, values ...string) corev1.NodeSelectorRequirement {
	return corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpIn, Values: values}
}

func affinityOf(terms []corev1.NodeSelectorTerm) *corev1.VolumeNodeAffinity {
	terms = slices.DeleteFunc(terms, func(t corev1.NodeSelectorTerm) bool { return len(t.MatchExpressions) == 0 })
	if len(terms) == 0 {
		return nil
	}
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: terms}}
}

// Excludes reports whether every term of a volume's affinity contradicts the
// segment. Requirements on keys that the segment lacks contradict nothing.
func Excludes(affinity *corev1.VolumeNodeAffinity, own Segment) bool {
	if affinity == nil || affinity.Required == nil {
		return false
	}
	return !slices.ContainsFunc(affinity.Required.NodeSelectorTerms, func(term corev1.NodeSelectorTerm) bool {
		return !slices.ContainsFunc(term.MatchExpressions, func(expr corev1.NodeSelectorRequirement) bool {
			value, reported := own[expr.Key]
			return reported && expr.Operator == corev1.NodeSelectorOpIn && !slices.Contains(expr.Values, value)
		})
	})
}
