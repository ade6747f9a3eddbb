package diagnosis

import (
	"context"
	"strings"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

func TestContent(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		long := strings.Repeat("n", 64)
		c.Add(fakecluster.Node("a"), fakecluster.Node("b"), fakecluster.Node(long))
		c.Start(func(context.Context) {})
		on := func(node string) *model.Volume {
			_, pv := fakecluster.Bound("data", node)
			return model.VolumeOf(pv)
		}
		for name, want := range map[string]struct {
			label, noted string
			pv           *model.Volume
			node, cause  string
		}{
			"it goes to its volume's node":            {pv: on("a"), node: "a"},
			"a label that names a node stands":        {label: "b", pv: on("a"), node: "b"},
			"it follows a volume that was adopted":    {label: "gone", pv: on("a"), node: "a"},
			"its volume's node is gone":               {pv: on("gone"), cause: "gone, no longer exists"},
			"its own node is gone, as is its volume":  {label: "gone", cause: "gone, no longer exists"},
			"the node's name does not fit in a label": {pv: on(long), cause: "too long"},
			"an import goes by its annotation":        {noted: "b", node: "b"},
			"an annotation yields to a label":         {label: "gone", noted: "b", cause: "gone, no longer exists"},
			"an annotation names no node":             {noted: "gone", cause: "Nothing says which node"},
			"nothing is known":                        {cause: "Nothing says which node"},
		} {
			got := Content(c.View, &model.Content{Node: want.label, NotedNode: want.noted}, want.pv)
			if got.Node != want.node || !strings.Contains(got.Cause, want.cause) || (got.Cause == "") != (want.cause == "") {
				t.Errorf("%s: got %+v", name, got)
			}
		}
	})
}
