package inspect

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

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
		c.API.PrependReactor("list", "persistentvolumes", func(clienttesting.Action) (bool, runtime.Object, error) {
			return true, &corev1.PersistentVolumeList{ListMeta: metav1.ListMeta{RemainingItemCount: new(int64(100_000))}}, nil
		})

		inspector := &Inspector{cluster: &survey.Cluster{API: c.API}}
		e, err := inspector.ExplainPod(t.Context(), fakecluster.Namespace, "db")
		if err != nil || e.Reason != "VolumesSplit" || len(e.Unread) != 1 {
			t.Errorf("got %+v, %v", e, err)
		}
		if slices.ContainsFunc(c.API.Actions(), func(a clienttesting.Action) bool { return a.Matches("list", "persistentvolumeclaims") }) {
			t.Error("the claims were listed")
		}
	})
}
