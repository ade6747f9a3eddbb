package route

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func populated(name, node string) *corev1.PersistentVolumeClaim {
	pvc := fakecluster.Pending(name, node)
	pvc.Spec.DataSourceRef = &corev1.TypedObjectReference{APIGroup: new("backup.example.com"), Kind: "Restore", Name: "x"}
	pvc.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	return pvc
}

func helperIn(namespace, node string) *corev1.PersistentVolumeClaim {
	pvc := fakecluster.Pending("prime-target", node)
	pvc.Namespace, pvc.UID = namespace, types.UID("helper in "+namespace)
	return pvc
}

func update(t *testing.T, c *fakecluster.Cluster, pvc *corev1.PersistentVolumeClaim, edit func(*corev1.PersistentVolumeClaim)) {
	t.Helper()
	api := c.API.CoreV1().PersistentVolumeClaims(pvc.Namespace)
	pvc, err := api.Get(t.Context(), pvc.Name, metav1.GetOptions{})
	if err != nil {
		t.Fatal(err)
	}
	edit(pvc)
	pvc.ResourceVersion += "0"
	if _, err := api.Update(t.Context(), pvc, metav1.UpdateOptions{}); err != nil {
		t.Fatal(err)
	}
	c.Pass(0)
}

func deselect(pvc *corev1.PersistentVolumeClaim) { delete(pvc.Annotations, names.SelectedNode) }

func TestHelperOfAnotherNamespaceDecidesNothing(t *testing.T) {
	for name, test := range map[string]struct {
		namespace  string
		free       int64
		realHelper bool
		want       string
	}{
		"the target's own namespace":         {namespace: fakecluster.Namespace, free: 1 << 40},
		"another namespace":                  {namespace: "blog", free: 1 << 40, want: "a"},
		"another, and the node is full":      {namespace: "blog"},
		"another, and the real one fills it": {namespace: "blog", realHelper: true, want: "a"},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				report := model.Report{State: model.Ready, Space: map[string]model.FreeSpace{fakecluster.Driver: {Free: &test.free}}}
				helper := helperIn(test.namespace, "a")
				start(c, fakecluster.Heartbeat("a", report), populated("target", "a"), helper)
				if test.realHelper {
					c.Add(helperIn("populator", "a"))
				}
				update(t, c, helper, deselect)
				if c.Pass(2 * time.Minute); c.Claim("target").Selected != test.want {
					t.Errorf("the target selects %q", c.Claim("target").Selected)
				}
			})
		})
	}
}

func TestHelperOfAnotherNamespaceTakesNoClaimAlong(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		helper, logs := helperIn("blog", ""), fakecluster.Pending("logs", "")
		deselect(helper)
		deselect(logs)
		start(c, populated("target", ""), helper, logs, podOf("target", "logs"))
		batch := c.View.Batch(c.View.Claims.Get("blog/prime-target"), true, state.NotPlaced)
		if len(batch.Unplaced) != 1 || len(batch.Pods) != 1 {
			t.Errorf("its batch has %d claims and %d pods", len(batch.Unplaced), len(batch.Pods))
		}
	})
}
