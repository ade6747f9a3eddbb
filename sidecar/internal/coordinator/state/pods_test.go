package state_test

import (
	"context"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

func TestNodesPodsAreReadAgainOnceOneStopsBeingPending(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.View.SeePods = true
		c.Add(&corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: fakecluster.Namespace, Name: "first"},
			Spec: corev1.PodSpec{NodeName: "a", Volumes: []corev1.Volume{{
				VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}},
			}}},
			Status: corev1.PodStatus{Phase: corev1.PodPending},
		})
		running, second := c.View.FollowRunningPods(c.API.CoreV1()), []*model.Pod{{}}
		c.Start(func(context.Context) {})
		stale := func(node string) bool { return len(running.Stale(second, node, time.Now())) > 0 }
		for _, node := range []string{"a", "b"} {
			if err := running.Read(t.Context(), running.Stale(second, node, time.Now())); err != nil || stale(node) {
				t.Fatalf("node %s is stale after a read: %v", node, err)
			}
		}

		// To a watch of pending pods, one that starts looks deleted.
		c.Pass(time.Millisecond)
		if err := c.API.CoreV1().Pods(fakecluster.Namespace).Delete(t.Context(), "first", metav1.DeleteOptions{}); err != nil {
			t.Fatal(err)
		}
		if c.Pass(time.Millisecond); !stale("a") || stale("b") {
			t.Errorf("the pod's node is stale: %t; the other: %t", stale("a"), stale("b"))
		}
	})
}
