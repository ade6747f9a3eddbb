package model

import (
	"encoding/json"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/lru"

	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// An Affinity is a PV's node affinity as JSON, which all volumes of a node can
// share. The empty one admits every node.
type Affinity string

// AffinityOf reads a PV's node affinity.
func AffinityOf(affinity *corev1.VolumeNodeAffinity) Affinity {
	if affinity == nil || affinity.Required == nil {
		return ""
	}
	encoded, _ := json.Marshal(affinity) // Plain API types always encode.
	return Affinity(intern(string(encoded)))
}

// A ParsedAffinity is an Affinity that can be matched against nodes.
type ParsedAffinity struct {
	// Admits reports whether the volume can be used on a node.
	Admits func(name string, nodeLabels map[string]string) bool
	// Pins are the labels that every admitted node has, and PinnedName its name, if there is only one term.
	Pins       labels.Set
	PinnedName string

	affinity corev1.VolumeNodeAffinity
	choices  bool
}

// parsed remembers the results of Parse, which is called for every PV of a node alike.
var parsed = lru.New(8192)

// Parse returns the affinity in usable form. Do not change the result.
func (a Affinity) Parse() *ParsedAffinity {
	if known, found := parsed.Get(a); found {
		return known.(*ParsedAffinity)
	}
	p := &ParsedAffinity{Pins: labels.Set{}}
	_ = json.Unmarshal([]byte(a), &p.affinity) // Only the empty affinity fails, and stays empty.
	p.Admits = topology.Matcher(&p.affinity)
	if required := p.affinity.Required; required != nil && len(required.NodeSelectorTerms) == 1 {
		p.readPins(required.NodeSelectorTerms[0])
	}
	parsed.Add(a, p)
	return p
}

func (p *ParsedAffinity) readPins(term corev1.NodeSelectorTerm) {
	for _, expr := range term.MatchExpressions {
		if expr.Operator == corev1.NodeSelectorOpIn && len(expr.Values) == 1 {
			p.Pins[expr.Key] = expr.Values[0]
		} else {
			p.choices = true
		}
	}
	for _, field := range term.MatchFields {
		if field.Operator == corev1.NodeSelectorOpIn && len(field.Values) == 1 {
			p.PinnedName = field.Values[0]
		}
	}
}

// Narrow reports whether the affinity describes one place, and offers no choice.
func (p *ParsedAffinity) Narrow() bool {
	oneNode := p.PinnedName != "" || p.Pins.Has(corev1.LabelHostname)
	oneSegment := len(p.Pins) > 0 && !p.choices
	return oneNode || oneSegment
}

// Contradicts reports whether every term wants another value for one of these labels.
// A label that is missing contradicts nothing, as kubelet may not have set it yet.
func (p *ParsedAffinity) Contradicts(nodeLabels map[string]string) bool {
	return topology.Excludes(&p.affinity, nodeLabels)
}
