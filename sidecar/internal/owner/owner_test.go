package owner

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const key = "disk.example.com/node"

func nodeAt(name, place string) Node { return Node{Name: name, Labels: map[string]string{key: place}} }

// pvOf returns a PV that creator made, if that is set, and whose affinity admits the places, if there are any.
func pvOf(creator string, places ...string) *model.Volume {
	pv := &corev1.PersistentVolume{}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "disk.example.com"}
	if creator != "" {
		pv.Spec.CSI.VolumeAttributes = map[string]string{names.ProvisionerIdentity: "1700000000000-42-disk.example.com-" + creator}
	}
	if len(places) > 0 {
		pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: key, Operator: corev1.NodeSelectorOpIn, Values: places}},
		}}}}
	}
	return model.VolumeOf(pv)
}

func TestOf(t *testing.T) {
	nodes := []Node{nodeAt("a", "1"), nodeAt("b", "2"), nodeAt("c", "3"), nodeAt("d", "3")}
	for name, c := range map[string]struct {
		pv   *model.Volume
		want Owner
	}{
		"its creator":                     {pvOf("a", "1"), Owner{Status: Held, Node: "a"}},
		"no affinity":                     {pvOf("a"), Owner{Status: Held, Node: "a"}},
		"a wide affinity":                 {pvOf("a", "1", "2"), Owner{Status: Held, Node: "a"}},
		"written by hand":                 {pvOf("", "2"), Owner{Status: Held, Node: "b", Inherited: true}},
		"renamed, with the same topology": {pvOf("gone", "2"), Owner{Status: Held, Node: "b", Inherited: true}},
		"its creator's name on another":   {pvOf("a", "9"), Owner{Status: Lost}},
		"creator gone":                    {pvOf("gone", "9"), Owner{Status: Lost}},
		"creator gone, no affinity":       {pvOf("gone"), Owner{Status: Unknown}},
		"creator gone, one node left":     {pvOf("gone", "9", "2"), Owner{Status: Ambiguous, Candidates: []string{"b"}}},
		"a topology that two share":       {pvOf("", "3"), Owner{Status: Ambiguous, Candidates: []string{"c", "d"}}},
	} {
		var creator *Node
		if i := slices.IndexFunc(nodes, func(n Node) bool { return n.Name == c.pv.Creator }); i >= 0 {
			creator = &nodes[i]
		}
		got := Of(c.pv, creator, func() []Node { return nodes })
		if diff := cmp.Diff(c.want, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
		if doubt := got.Doubt(c.pv); (doubt == "") != (got.Status == Held) {
			t.Errorf("%s: the doubt is %q", name, doubt)
		}
		for _, node := range nodes {
			if got.Node == node.Name && !MayHold(c.pv, node) {
				t.Errorf("%s: %s holds it, but MayHold denies that", name, node.Name)
			}
		}
	}
}

func TestAReportNeverGivesANodeAVolume(t *testing.T) {
	displaced := Owner{Status: Displaced, Candidates: []string{"new"}}
	for _, c := range []struct{ before, want Owner }{
		{Owner{Status: Lost}, displaced},
		{Owner{Status: Unknown}, displaced},
		{Owner{Status: Held, Node: "b", Inherited: true}, displaced},
		{Owner{Status: Held, Node: "new", Inherited: true}, Owner{Status: Held, Node: "new", Inherited: true}},
		{Owner{Status: Held, Node: "a"}, Owner{Status: Held, Node: "a"}},
	} {
		if diff := cmp.Diff(c.want, c.before.SeenOn([]string{"new"})); diff != "" {
			t.Errorf("%+v (-want +got):\n%s", c.before, diff)
		}
	}
}
