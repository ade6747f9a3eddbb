package readiness

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/nodetest"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// A rig is a marker at work on node a, whose driver's class asks for the class label.
type rig struct {
	*fakecluster.Cluster
	marker *Marker
	stop   func()
}

func start(c *fakecluster.Cluster, node *corev1.Node, hasCapacity, known bool) rig {
	class := fakecluster.Class(nil)
	class.AllowedTopologies = []corev1.TopologySelectorTerm{{
		MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: classLabel, Values: []string{"true"}}},
	}}
	c.Add(node, class)
	local := nodetest.View(c.API)
	marker := New(Options{
		Local: local, Nodes: c.API.CoreV1().Nodes(),
		HasCapacity: func(string) (bool, bool) { return hasCapacity, known },
		Advertised:  func() bool { return true },
	})
	c.Go(append(local.Caches(), marker.Registration).Run)
	return rig{c, marker, c.Go(marker.Run)}
}

var readyLabel, classLabel = names.ReadyLabel(fakecluster.Driver), names.ClassLabel(fakecluster.Driver)

func (r rig) node() *model.Node {
	r.Pass(time.Second)
	return r.marker.Local.Node()
}

func TestClassLabelFollowsCapacity(t *testing.T) {
	for name, want := range map[string]struct {
		before             string
		hasCapacity, known bool
		after              string
	}{
		"it has capacity":                   {hasCapacity: true, known: true, after: "true"},
		"it is full":                        {before: "true", known: true},
		"a label stays until that is known": {before: "true", after: "true"},
		"none is set until that is known":   {},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				node := fakecluster.Node("a")
				node.Labels[names.ClassLabel("deleted")] = "true"
				if want.before != "" {
					node.Labels[classLabel] = want.before
				}
				labels := start(c, node, want.hasCapacity, want.known).node().Labels
				if labels[readyLabel] != "true" || labels[classLabel] != want.after || labels[names.ClassLabel("deleted")] != "" {
					t.Errorf("the labels are %v", labels)
				}
			})
		})
	}
}

func TestLabelsGoWhileTheNodeBacksOffAndWhenItStops(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		r := start(c, fakecluster.Node("a"), true, true)
		expect := func(when, want string) {
			if labels := r.node().Labels; labels[readyLabel] != want || labels[classLabel] != want {
				t.Errorf("%s, the labels are %v", when, labels)
			}
		}
		r.marker.Local.Backoff.Set(state.AllClasses, "broken disk")
		expect("backing off", "")
		r.marker.Local.Backoff.Set(state.AllClasses, "")
		expect("serving again", "true")
		r.stop()
		expect("stopped", "")
	})
}

func TestStartupTaintGoesOnceKubeletKnowsTheDriver(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		node := fakecluster.Node("a")
		node.Spec.Taints = []corev1.Taint{{Key: names.StartupTaintPrefix + fakecluster.Driver}, {Key: "dedicated"}}
		r := start(c, node, true, true)
		if taints := r.node().Taints; len(taints) != 2 {
			t.Errorf("before the driver has registered, the taints are %v", taints)
		}
		c.Add(&storagev1.CSINode{
			ObjectMeta: metav1.ObjectMeta{Name: "a"},
			Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: fakecluster.Driver}}},
		})
		if taints := r.node().Taints; len(taints) != 1 || taints[0].Key != "dedicated" {
			t.Errorf("afterwards, the taints are %v", taints)
		}
	})
}
