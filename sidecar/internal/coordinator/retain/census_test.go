package retain

import (
	"context"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func TestHoldNamesTheUsersClaimAtEachStepOfAMove(t *testing.T) {
	claim, own := fakecluster.Bound("data", "a")
	own.Annotations[names.MovedBy] = "move-x"
	staging, source := fakecluster.Bound("move-x-0-source", "a")
	source.Annotations[names.MovedBy] = "move-x"
	source.Annotations[names.StandsFor] = own.Name

	marked := claim.DeepCopy()
	marked.Annotations[names.Replacing] = "1Gi"
	detached := own.DeepCopy()
	detached.Spec.ClaimRef = &corev1.ObjectReference{Namespace: fakecluster.Namespace, Name: names.ReplacementName(own.Name), UID: own.UID}
	stranger := fakecluster.Pending("stranger", "a")
	stranger.Spec.VolumeName = own.Name
	stranger.Annotations[names.Replacing] = "1Gi"

	for name, objects := range map[string][]runtime.Object{
		"while it is copied":            {claim, own},
		"while its PV is detached":      {marked, detached},
		"while it has no PV":            {marked},
		"while another asks for its PV": {claim, own, stranger},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				census := NewCensus(c.View, func(string) int { return 0 })
				c.Add(fakecluster.Node("a"), staging, source)
				c.Add(objects...)
				c.Start(func(context.Context) {})
				census.Survey()
				if got := census.HoldOn(c.View.Nodes.Get("a")).Moving; !slices.Equal(got, []string{fakecluster.Namespace + "/data"}) {
					t.Errorf("the hold names %q", got)
				}
			})
		})
	}
}
