package e2e

import (
	"maps"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	scaleDownDisabled = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
	doNotDisrupt      = "karpenter.sh/do-not-disrupt"
)

func (n *node) keptFromAutoscalers() bool {
	annotations := n.object().Annotations
	return annotations[scaleDownDisabled] == "true" && annotations[doNotDisrupt] == "true"
}

// retention returns the autoscalers' annotations, and ours that go with them.
func (n *node) retention() map[string]string {
	annotations := n.object().Annotations
	maps.DeleteFunc(annotations, func(key, _ string) bool {
		return key != scaleDownDisabled && key != doNotDisrupt && !strings.HasPrefix(key, "retain."+ours)
	})
	return annotations
}

func TestAutoscalersAreKeptFromANodeWhileItHasData(t *testing.T) {
	bothModes(t, func(w *world) {
		w.args = append(w.args, "--rescue-grace=1s")
		w.class()
		scratch, a := w.node("scratch", "10Gi"), w.node("a", "10Gi", follower)
		users := map[string]string{doNotDisrupt: "true"}
		a.edit(func(n *corev1.Node) { metav1.SetMetaDataAnnotation(&n.ObjectMeta, doNotDisrupt, "true") })
		w.bind("scratch", scratch, inClass(w.namedClass(w.name+"-scratch", expendable)))
		volume := w.bind("data", a)
		w.eventually("the annotations", a.keptFromAutoscalers)

		w.editPV(volume, retain)
		w.deleteClaim("data")
		w.throughout(aWhile, "a retained volume keeps its node", a.keptFromAutoscalers)
		equal(w, "annotations on the node with scratch data", scratch.retention(), nil)

		w.editPV(volume, func(v *pv) { v.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete })
		awaitEqual(w, "annotations on the empty node", a.retention, users)
	})
}

func TestSnapshotKeepsItsNodeUntilCleanup(t *testing.T) {
	bothModes(t, func(w *world) {
		w.args = append(w.args, "--rescue-grace=1s", "--heartbeat-interval=1s")
		w.class()
		a := w.node("a", "10Gi")
		volume := w.bind("data", a)
		w.snapshot("backup", "data", a)
		w.eventually("the annotations", a.keptFromAutoscalers)
		w.deleteClaim("data")
		w.awaitNoPV(volume)
		w.throughout(aWhile, "the snapshot keeps its node", a.keptFromAutoscalers)
		w.awaitOutput([]string{"status", "--driver", w.driver}, "0+1", "node "+a.name+" has 1 snapshot")

		a.powerOff()
		w.awaitOutput([]string{"cleanup", "--driver", w.driver}, "Removed the autoscalers' annotations on node/"+a.name)
		equal(w, "annotations after the cleanup", a.retention(), nil)
	})
}

func TestStatusNamesTheNodesThatRBACLeavesToAutoscalers(t *testing.T) {
	w := newWorld(t)
	w.usePeerRBAC("get, watch, list, delete, update, create")
	w.class()
	a := w.node("a", "10Gi")
	w.bind("data", a)
	w.awaitOutput([]string{"status", "--driver", w.driver}, "an autoscaler may remove 1 node with data: "+a.name, "allow patch on nodes")
	w.awaitOutput([]string{"explain", "node/" + a.name}, "An autoscaler may remove it")
}
