package standalone

import (
	"testing"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func TestMistypedAnnotationOfABoundClaimIsReportedByItsNode(t *testing.T) {
	for name, want := range map[string]struct {
		node, value string
		// unselected claims have been bound by hand, or restored.
		unselected, warned bool
	}{
		"on this node":            {node: "a", value: "maybe", warned: true},
		"with no selected node":   {node: "a", value: "maybe", unselected: true, warned: true},
		"on another node":         {node: "b", value: "maybe"},
		"with a sound annotation": {node: "a", value: "true"},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				start(c, 0)
				pvc, pv := fakecluster.Bound("data", want.node)
				if want.unselected {
					clear(pvc.Annotations)
				}
				pvc.Annotations[names.StartAfresh] = want.value
				c.Add(pvc)
				c.Add(pv) // It tells whose the claim is, and may arrive after it.
				c.Pass(time.Second)
				if got := c.Said("data", names.InvalidAnnotation); got != want.warned {
					t.Errorf("warned: %t", got)
				}
			})
		})
	}
}
