package inspect

import (
	"slices"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotfake "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1/fake"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// inspectorOfLargeCluster has a list of all PVs say that there are 100,000. more continues that of the unrouted ones.
func inspectorOfLargeCluster(c *fakecluster.Cluster, more string) *Inspector {
	c.API.PrependReactor("list", "persistentvolumes", func(action clienttesting.Action) (bool, runtime.Object, error) {
		switch action.(clienttesting.ListAction).GetListRestrictions().Labels.String() {
		case "":
			return true, &corev1.PersistentVolumeList{ListMeta: metav1.ListMeta{RemainingItemCount: new(int64(100_000))}}, nil
		case "!" + names.RouteLabel:
			return more != "", &corev1.PersistentVolumeList{ListMeta: metav1.ListMeta{Continue: more}}, nil
		}
		return false, nil, nil
	})
	c.API.PrependReactor("list", "volumesnapshotcontents", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, &snapshotv1.VolumeSnapshotContentList{}, nil
	})
	sources := datasource.Client{Core: c.API.CoreV1(), Snapshots: &snapshotfake.FakeSnapshotV1{Fake: &c.API.Fake}}
	return &Inspector{cluster: &survey.Cluster{API: c.API, Sources: sources}}
}

func TestInALargeClusterOnlyWhatBearsOnANodeIsRead(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(fakecluster.Class(nil))
		addServing(c, "a", model.Report{Unrouted: true})
		addBound(c, "unrouted", "a")
		pvc, pv := fakecluster.Bound("routed", "a")
		pv.Labels = map[string]string{names.RouteLabel: "a"}
		c.Add(pvc, pv, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: fakecluster.Namespace, Name: "db"},
			Spec: corev1.PodSpec{NodeSelector: map[string]string{"disk": "none"}, Volumes: []corev1.Volume{{
				VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: pvc.Name}},
			}}},
			Status: corev1.PodStatus{Phase: corev1.PodPending},
		})
		e, err := inspectorOfLargeCluster(c, "").ExplainNode(t.Context(), "a")
		if err != nil || e.Reason != "PodCannotRunAtVolume" || !strings.Contains(e.Cause, "2 volumes") || len(e.Unread) != 1 {
			t.Errorf("got %+v, %v", e, err)
		}
	})
}

func TestANodeIsCalledEmptyOnlyIfEveryUnroutedPVWasRead(t *testing.T) {
	for more, says := range map[string]string{"": "holds no data", "more": "counted in full only by status"} {
		fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
			addServing(c, "a", model.Report{})
			e, err := inspectorOfLargeCluster(c, more).ExplainNode(t.Context(), "a")
			if err != nil || !strings.Contains(e.Cause, says) || strings.Contains(e.Cause, "holds no data") != (more == "") {
				t.Errorf("got %+v, %v", e, err)
			}
		})
	}
}

func TestInALargeClusterOnlyWhatBearsOnAPodIsRead(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(fakecluster.Class(nil))
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: fakecluster.Namespace, Name: "db"}, Status: corev1.PodStatus{Phase: corev1.PodPending}}
		for _, name := range []string{"a", "b"} {
			addServing(c, name, model.Report{Unrouted: true})
			addBound(c, name, name)
			source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
			pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: source})
		}
		c.Add(pod)
		inspector := inspectorOfLargeCluster(c, "")
		e, err := inspector.ExplainPod(t.Context(), fakecluster.Namespace, "db")
		if err != nil || e.Reason != "VolumesSplit" || len(e.Unread) != 1 {
			t.Errorf("got %+v, %v", e, err)
		}
		if slices.ContainsFunc(c.API.Actions(), func(a clienttesting.Action) bool { return a.Matches("list", "persistentvolumeclaims") }) {
			t.Error("the claims were listed")
		}
	})
}
