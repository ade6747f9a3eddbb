package state_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// rebuilt returns the heartbeat of a node from an earlier cluster, first sent just now.
func rebuilt(node string, hints ...model.Hint) *coordinationv1.Lease {
	lease := fakecluster.Heartbeat(node, model.Report{State: model.Ready, Rebuilt: &model.Rebuilt{Pod: "driver-" + node, Volumes: hints}})
	lease.CreationTimestamp = metav1.Now()
	return lease
}

// oldPV returns a PV that names claim data, and is not bound.
func oldPV(phase corev1.PersistentVolumePhase, claim types.UID, age time.Duration) *corev1.PersistentVolume {
	_, pv := fakecluster.Bound("data", "a")
	pv.CreationTimestamp = metav1.NewTime(time.Now().Add(-age))
	pv.Spec.ClaimRef.UID = claim
	pv.Status = corev1.PersistentVolumeStatus{Phase: phase, LastPhaseTransitionTime: new(metav1.Now())}
	return pv
}

func registered(node string) *storagev1.CSINode {
	return &storagev1.CSINode{
		ObjectMeta: metav1.ObjectMeta{Name: node},
		Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: fakecluster.Driver}}},
	}
}

func follow(c *fakecluster.Cluster, objects ...runtime.Object) {
	c.View.SeePods = true
	c.Add(fakecluster.Class(nil), fakecluster.Node("a"), fakecluster.Node("b"))
	c.Add(objects...)
	c.Start(func(context.Context) {})
}

// wantHold checks what a claim waits for. An empty text stands for nothing.
func wantHold(t *testing.T, c *fakecluster.Cluster, claim, text string) {
	t.Helper()
	hold, err := c.View.HoldOn(t.Context(), c.Claim(claim))
	if err != nil {
		t.Fatal(err)
	}
	got := ptr.Deref(hold, state.Hold{}).For
	if (got == "") != (text == "") || !strings.Contains(got, text) {
		t.Errorf("%s waits for %q, and not for %q", claim, got, text)
	}
}

var dataHint = model.HintOf(fakecluster.Namespace+"/data", "pv-data", false)

func TestWhichOldVolumesHoldAClaim(t *testing.T) {
	type objects = []runtime.Object
	for name, test := range map[string]struct {
		objects objects
		want    string
	}{
		"none":                            {},
		"a reserved PV":                   {objects{oldPV(corev1.VolumeAvailable, "", 0)}, "PV data, which is reserved"},
		"a PV from a backup":              {objects{oldPV(corev1.VolumeReleased, "earlier", 0)}, "restored from a backup"},
		"the PV of a deleted claim":       {objects{oldPV(corev1.VolumeReleased, "earlier", time.Hour)}, ""},
		"a node's volume":                 {objects{rebuilt("a", dataHint)}, "the volume that node a has"},
		"two nodes' volumes":              {objects{rebuilt("b", dataHint), rebuilt("a", dataHint)}, "node a has"},
		"a volume of a node that is gone": {objects{rebuilt("gone", dataHint)}, ""},
		"another namespace's volume":      {objects{rebuilt("a", model.HintOf("other/data", "pv-data", false))}, ""},
		"a volume that still has its PV":  {objects{rebuilt("a", dataHint), oldPV(corev1.VolumeReleased, "earlier", time.Hour)}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				follow(c, append(test.objects, fakecluster.Pending("data", "b"))...)
				wantHold(t, c, "data", test.want)
			})
		})
	}
}

func TestClaimsThatWantNoOldDataAreNotHeld(t *testing.T) {
	for name, edit := range map[string]func(*corev1.PersistentVolumeClaim){
		"afresh":     func(pvc *corev1.PersistentVolumeClaim) { pvc.Annotations[names.StartAfresh] = "true" },
		"every node": func(pvc *corev1.PersistentVolumeClaim) { pvc.Annotations[names.EveryNode] = "true" },
		"ephemeral": func(pvc *corev1.PersistentVolumeClaim) {
			pvc.OwnerReferences = []metav1.OwnerReference{{Kind: "Pod", Controller: new(true)}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				pvc := fakecluster.Pending("data", "b")
				edit(pvc)
				follow(c, pvc, rebuilt("a", dataHint), registered("b"))
				wantHold(t, c, "data", "")
			})
		})
	}
}

func TestOtherClaimsOfAHeldClaimsPodWaitToo(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: fakecluster.Namespace, Name: "db"}}
		for _, claim := range []string{"data", "logs"} {
			source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
			pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: source})
			c.Add(fakecluster.Pending(claim, "b"))
		}
		follow(c, pod, fakecluster.Pending("unrelated", "b"), rebuilt("a", dataHint))
		wantHold(t, c, "logs", "for claim data")
		wantHold(t, c, "unrelated", "")
	})
}

func TestClaimsWaitForTheNodesOfARebuiltCluster(t *testing.T) {
	for name, end := range map[string]func(*fakecluster.Cluster){
		"until they report": func(c *fakecluster.Cluster) { c.Add(rebuilt("b")) },
		"but not for ever":  func(c *fakecluster.Cluster) { c.Pass(time.Minute) },
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				follow(c, fakecluster.Pending("data", "a"), rebuilt("a"), registered("b"))
				c.Pass(9 * time.Minute)
				wantHold(t, c, "data", "the sidecar on node b to start")
				end(c)
				c.Pass(2 * time.Second)
				wantHold(t, c, "data", "")
			})
		})
	}
}

func TestNewClusterWaitsForNoNode(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		first := fakecluster.Heartbeat("a", model.Report{State: model.Ready})
		first.CreationTimestamp = metav1.Now()
		follow(c, fakecluster.Pending("data", "a"), first, registered("b"))
		wantHold(t, c, "data", "")
	})
}

func TestStartingNodesAreThoseOfTheSidecarsDaemonSet(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		for node, daemonSet := range map[string]types.UID{"a": "driver", "b": "driver", "c": "other", "gone": "driver"} {
			c.Add(&corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{
					Namespace: fakecluster.Namespace, Name: string(daemonSet) + "-" + node,
					OwnerReferences: []metav1.OwnerReference{{UID: daemonSet, Controller: new(true)}},
				},
				Spec: corev1.PodSpec{NodeName: node},
			})
		}
		follow(c, fakecluster.Node("c"), rebuilt("a"))
		if nodes, err := c.View.StartingNodes(t.Context()); err != nil || !slices.Equal(nodes, []string{"b"}) {
			t.Errorf("it waits for %q, with error %v", nodes, err)
		}
	})
}
