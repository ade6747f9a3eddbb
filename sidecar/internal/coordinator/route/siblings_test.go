package route

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func selectNode(pvc *corev1.PersistentVolumeClaim) {
	pvc.Annotations[names.SelectedNode] = "a"
	pvc.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: "kube-scheduler"}}
}

func TestSyncsGrowInProportionToAPodsClaims(t *testing.T) {
	const size, syncsPerClaim = 40, 8
	for name, end := range map[string]func(*corev1.PersistentVolumeClaim){
		"bound":       func(pvc *corev1.PersistentVolumeClaim) { pvc.Spec.VolumeName = pvc.Name },
		"rescheduled": deselect,
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				var claims []*corev1.PersistentVolumeClaim
				var mounted []string
				for i := range size {
					pvc := fakecluster.Pending(fmt.Sprint("data-", i), "")
					deselect(pvc)
					c.Add(pvc)
					claims, mounted = append(claims, pvc), append(mounted, pvc.Name)
				}
				c.View.SeePods = true
				c.Add(fakecluster.Class(nil), fakecluster.Node("a"), serving(0), podOf(mounted...))
				r := New(Options{View: c.View, Sources: datasource.Client{Core: c.API.CoreV1()}, Writer: c.Writer, Events: c.Events, Metrics: c.Metrics})
				var syncs atomic.Int64
				replaced := r.claims
				r.claims = loop.New(func(ctx context.Context, key string) (time.Duration, error) {
					syncs.Add(1)
					return r.syncClaim(ctx, key)
				}, loop.Options{})
				c.Go(replaced.Run) // Only that ends its queue.
				c.Start(r.Run)

				for _, pvc := range claims {
					update(t, c, pvc, selectNode)
				}
				for _, name := range mounted {
					if got := c.Claim(name); got.Route != "a" || len(got.Gang) != size {
						t.Fatalf("%s has route %q, and a gang of %d", name, got.Route, len(got.Gang))
					}
				}
				for _, pvc := range claims {
					update(t, c, pvc, end)
				}
				if syncs.Load() > size*syncsPerClaim {
					t.Errorf("%d claims took %d syncs", size, syncs.Load())
				}
			})
		})
	}
}

func TestGangIsRewrittenAtOnceWhenAMemberIsDeleted(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		data, logs := fakecluster.Pending("data", "a"), fakecluster.Pending("logs", "a")
		for _, pvc := range []*corev1.PersistentVolumeClaim{data, logs} {
			pvc.Labels, pvc.Annotations[names.Gang] = map[string]string{names.RouteLabel: "a"}, "data,logs"
		}
		start(c, serving(0), data, logs)
		if err := c.API.CoreV1().PersistentVolumeClaims(logs.Namespace).Delete(t.Context(), logs.Name, metav1.DeleteOptions{}); err != nil {
			t.Fatal(err)
		}
		if c.Pass(0); c.Claim("data").Gang != nil {
			t.Errorf("its gang is %q", c.Claim("data").Gang)
		}
	})
}

func TestWaitForSiblingsHasAnEvent(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		data, logs := fakecluster.Pending("data", ""), fakecluster.Pending("logs", "")
		selectNode(data)
		deselect(logs)
		start(c, serving(0), podOf("data", "logs"), data, logs)
		if c.Pass(siblingSilence / 2); c.Said("data", names.WaitingForClaims) {
			t.Error("it has an event at once")
		}
		if c.Pass(siblingSilence); !c.Said("data", names.WaitingForClaims) {
			t.Error("it waits in silence")
		}
	})
}
