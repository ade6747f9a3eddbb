package immediate

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func unplaced(name, class string) *corev1.PersistentVolumeClaim {
	pvc := fakecluster.Pending(name, "")
	delete(pvc.Annotations, names.SelectedNode)
	pvc.Spec.StorageClassName = &class
	return pvc
}

// startWithHalfAPod has a pod mount the claims data and logs, of which only data exists.
func startWithHalfAPod(c *fakecluster.Cluster) {
	class := fakecluster.Class(nil)
	class.VolumeBindingMode = new(storagev1.VolumeBindingImmediate)
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: fakecluster.Namespace, Name: "db"}, Status: corev1.PodStatus{Phase: corev1.PodPending}}
	for _, claim := range []string{"data", "logs"} {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{
			VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}},
		})
	}
	report := model.Report{State: model.Ready, Space: map[string]model.FreeSpace{class.Name: {Free: new(int64(1 << 30))}}}
	c.View.SeePods = true
	c.Add(class, pod, fakecluster.Node("a"), fakecluster.Heartbeat("a", report), unplaced("data", class.Name))
	c.Start(New(Options{View: c.View, Sources: datasource.Client{Core: c.API.CoreV1()}, Writer: c.Writer, Events: c.Events, Grace: time.Minute}).Run)
}

func TestClaimWaitsUntilItsPodsOtherClaimsExist(t *testing.T) {
	for name, class := range map[string]string{"of our driver": fakecluster.Driver, "of another": "other"} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				startWithHalfAPod(c)
				if c.Pass(3 * time.Second); c.Claim("data").Selected != "" {
					t.Fatal("it was placed without its sibling")
				}
				c.Add(unplaced("logs", class))
				if c.Pass(time.Second); c.Claim("data").Selected != "a" {
					t.Error("it still waits")
				}
			})
		})
	}
}

func TestClaimIsPlacedIfItsPodsOtherClaimNeverComes(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		startWithHalfAPod(c)
		if c.Pass(11 * time.Second); c.Claim("data").Selected != "a" {
			t.Error("it still waits")
		}
	})
}

func TestWaitForAPodsOtherClaimHasAnEvent(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		startWithHalfAPod(c)
		if c.Pass(warnAfter / 2); c.Said("data", names.WaitingForClaims) {
			t.Error("it has an event at once")
		}
		if c.Pass(warnAfter); !c.Said("data", names.WaitingForClaims) {
			t.Error("it waits in silence")
		}
	})
}
