package route

import (
	"slices"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func start(c *fakecluster.Cluster, objects ...runtime.Object) {
	c.View.SeePods = true
	c.Add(append(objects, fakecluster.Class(nil), fakecluster.Node("a"))...)
	c.Start(New(Options{View: c.View, Sources: datasource.Client{Core: c.API.CoreV1()}, Writer: c.Writer, Events: c.Events, Metrics: c.Metrics, StandingBy: func() bool { return false }}).Run)
}

func serving(operations model.Operations) *coordinationv1.Lease {
	return fakecluster.Heartbeat("a", model.Report{State: model.Ready, Serves: operations})
}

func podOf(claims ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: fakecluster.Namespace, Name: "db"}, Status: corev1.PodStatus{Phase: corev1.PodPending}}
	for _, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{
			VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}},
		})
	}
	return pod
}

func TestStaleLabelIsCorrectedOnceTheNodeHasAHeartbeat(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		pvc := fakecluster.Pending("data", "a")
		pvc.Labels = map[string]string{names.RouteLabel: "b"}
		start(c, pvc)
		if c.Pass(time.Minute); c.Claim("data").Route == "a" {
			t.Fatal("it was routed to a node without a sidecar")
		}
		if c.Add(serving(0)); c.Claim("data").Route != "a" {
			t.Errorf("its route is %q", c.Claim("data").Route)
		}
	})
}

func TestClaimsOfOnePodAreRoutedAsAGang(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		start(c, serving(0), podOf("data", "logs"), fakecluster.Pending("data", "a"), fakecluster.Pending("logs", "a"))
		if got := c.Claim("data"); got.Route != "a" || !slices.Equal(got.Gang, []string{"data", "logs"}) {
			t.Errorf("its route is %q, and its gang %q", got.Route, got.Gang)
		}
	})
}

func TestClaimIsRescheduledIfItsSiblingIsNeverSelected(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		data, logs := fakecluster.Pending("data", "a"), fakecluster.Pending("logs", "")
		data.ManagedFields, logs.Annotations = []metav1.ManagedFieldsEntry{{Manager: "kube-scheduler"}}, nil
		start(c, serving(0), podOf("data", "logs"), data, logs)
		if c.Pass(siblingTimeout - time.Second); c.Claim("data").Route != "" || c.Claim("data").Selected != "a" {
			t.Fatalf("it did not wait: %+v", c.Claim("data"))
		}
		if c.Pass(2 * time.Second); c.Claim("data").Selected != "" || !c.Said("data", names.PodIncomplete) {
			t.Errorf("it was not rescheduled: %+v", c.Claim("data"))
		}
	})
}

func TestBoundClaimIsRoutedOnlyForWhatItsNodeServes(t *testing.T) {
	for serves, want := range map[model.Operations]string{0: "", model.Resize: "a"} {
		fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
			pvc, pv := fakecluster.Bound("data", "a")
			pvc.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
			start(c, serving(serves), pvc, pv)
			if c.Pass(time.Second); c.Claim("data").Route != want {
				t.Errorf("with operations %b, its route is %q", serves, c.Claim("data").Route)
			}
		})
	}
}

func TestReassignmentThatWasCutShortIsFinished(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		origin, pv := fakecluster.Bound("origin", "a")
		moved, clone := fakecluster.Pending("moved", "a"), fakecluster.Pending("clone", "b")
		moved.Labels, moved.Annotations[names.Gang] = map[string]string{names.RouteLabel: "a"}, "clone,moved"
		clone.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "origin"}
		ready := fakecluster.Heartbeat("a", model.Report{State: model.Ready, Space: map[string]model.FreeSpace{fakecluster.Driver: {}}})
		start(c, ready, fakecluster.Node("b"), origin, pv, moved, clone, podOf("moved", "clone"))
		if c.Pass(time.Second); c.Claim("clone").Selected != "a" {
			t.Errorf("the clone selects %q", c.Claim("clone").Selected)
		}
	})
}
