package client_test

import (
	"errors"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func routedClaim() *corev1.PersistentVolumeClaim {
	pvc := fakecluster.Pending("data", "a")
	pvc.Labels = map[string]string{names.RouteLabel: "a"}
	pvc.Annotations[names.Gang] = "data,logs"
	pvc.Annotations[names.FailedOn] = "b"
	return pvc
}

func TestRescheduleLeavesNoTraceOfTheNodeButItsFailure(t *testing.T) {
	for _, mayPatch := range []bool{true, false} {
		fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
			c.Add(routedClaim())
			landed, err := client.NewWriter(c.API.CoreV1(), c.Events, mayPatch).RescheduleFailed(t.Context(), c.Claim("data"))
			if !landed || err != nil {
				t.Fatalf("landed: %t, error: %v", landed, err)
			}
			got := c.Claim("data")
			selects := got.Selected != "" || got.BlankSelection
			if selects || got.Route != "" || got.Gang != nil {
				t.Errorf("the claim is %+v", got)
			}
			if !slices.Equal(got.FailedOn, []string{"b", "a"}) {
				t.Errorf("it failed on %q", got.FailedOn)
			}
		})
	}
}

func TestWriteThatDoesNotLand(t *testing.T) {
	claims := corev1.Resource("persistentvolumeclaims")
	for name, test := range map[string]struct {
		reply   error
		refused bool
	}{
		"overtaken":           {reply: apierrors.NewConflict(claims, "data", errors.New("changed"))},
		"gone":                {reply: apierrors.NewNotFound(claims, "data")},
		"forbidden":           {reply: apierrors.NewForbidden(claims, "data", errors.New("no")), refused: true},
		"undone by admission": {refused: true},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				c.Add(routedClaim())
				c.API.PrependReactor("patch", claims.Resource, func(clienttesting.Action) (bool, runtime.Object, error) {
					return true, routedClaim(), test.reply
				})
				landed, err := c.Writer.Reschedule(t.Context(), c.Claim("data"))
				c.Pass(0)
				warned := c.Said("data", names.RoutingRefused)
				if landed || (err != nil) != test.refused || warned != test.refused {
					t.Errorf("landed: %t, warned: %t, error: %v", landed, warned, err)
				}
				_, err = c.Writer.Reschedule(t.Context(), c.Claim("data"))
				if wait := loop.Postponed(err); (wait > 0) != test.refused {
					t.Errorf("the next attempt waits for %s", wait)
				}
			})
		})
	}
}

func TestVersionThatWasOverwrittenIsNotWrittenAgain(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(routedClaim())
		seen := c.Claim("data")
		for _, node := range []string{"b", "c"} {
			if landed, err := c.Writer.Assign(t.Context(), seen, node, nil); err != nil || landed != (node == "b") {
				t.Errorf("node %s: landed: %t, error: %v", node, landed, err)
			}
		}
		if got := c.Claim("data"); got.Selected != "b" || got.Route != "b" {
			t.Errorf("the claim is %+v", got)
		}
	})
}

func TestOversizedGangIsRoutedOneByOne(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(fakecluster.Pending("data", "a"))
		if _, err := c.Writer.Route(t.Context(), c.Claim("data"), "a", slices.Repeat([]string{"x"}, model.MaxGang+1)); err != nil {
			t.Fatal(err)
		}
		c.Pass(0)
		if got := c.Claim("data"); got.Route != "a" || got.Gang != nil || !c.Said("data", names.TooManyClaims) {
			t.Errorf("the claim is %+v", got)
		}
	})
}

func TestClaimIsBoundOnlyToAReservedPVThatSuitsIt(t *testing.T) {
	for mode, want := range map[corev1.PersistentVolumeMode]string{corev1.PersistentVolumeFilesystem: "data", corev1.PersistentVolumeBlock: ""} {
		fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
			_, pv := fakecluster.Bound("data", "a")
			pv.Spec.ClaimRef.UID = ""
			pv.Spec.VolumeMode = &mode
			c.Add(pv, fakecluster.Pending("data", "a"))
			suits, err := c.Writer.Bind(t.Context(), c.Claim("data"), model.VolumeOf(pv))
			if got := c.Claim("data").Volume; err != nil || suits != (want != "") || got != want {
				t.Errorf("%s: it names PV %q; suits: %t, error: %v", mode, got, suits, err)
			}
		})
	}
}
