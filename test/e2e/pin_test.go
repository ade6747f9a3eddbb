package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

var followsPod = classNote("node-affinity", "driver")

func affinityToHostname(n *node) *corev1.VolumeNodeAffinity {
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{n.object().Labels[corev1.LabelHostname]}}},
	}}}}
}

func TestPodIsLedToItsDataWhateverTheDriverReports(t *testing.T) {
	t.Parallel()
	for name, option := range map[string]nodeOption{
		"no topology":          noTopology,
		"none for its volumes": like("azure"),
		"a zone":               configured(func(c *driver.Config) { c.Topology = map[string]string{c.Name + "/zone": "z"} }),
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.class()
			a, b := w.node("a", "10Gi", option), w.node("b", "10Gi", option, follower)
			w.bind("pinned", a)
			w.bind("typo", a, inClass(w.namedClass(w.name+"-typo", classNote("node-affinity", "drvier"))))
			w.bind("free", a, inClass(w.namedClass(w.name+"-free", followsPod)))
			for _, claim := range []string{"pinned", "typo", "free"} {
				w.pod(claim, claim, prefers(b))
			}
			w.awaitPodOn("pinned", a)
			w.awaitPodOn("typo", a)
			w.awaitPodOn("free", b)
			w.awaitEvent(w.name+"-typo", "InvalidAnnotation", ours+"node-affinity", `"drvier"`)
		})
	}
}

func TestStatusNamesOlderPVsUntilTheyArePinned(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi", noTopology)
	w.bind("pinned", a)
	w.bind("free", a, inClass(w.namedClass(w.name+"-free", followsPod)))
	old := w.legacy("old", a)
	w.awaitOutput([]string{"status", "--driver", w.driver}, "a pod may start away from the data of 1 PV: "+old+";")

	w.editPV(old, func(v *pv) { v.Spec.NodeAffinity = affinityToHostname(a) })
	equal(w, "unpinned PVs", w.status().Unpinned, nil)
}
