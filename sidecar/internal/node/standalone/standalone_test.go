package standalone

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/nodetest"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// start runs the stand-in of node a, in a cluster of two nodes.
func start(c *fakecluster.Cluster, free int64) {
	c.Add(fakecluster.Node("a"), fakecluster.Node("b"))
	options := nodetest.View(c.API).Options
	options.Scope = Scope("a", fakecluster.Node("a").Labels)
	local := state.New(options)
	s := New(Options{
		Local: local, Journal: journal.New(journal.Options{}), Writer: c.Writer, Events: c.Events, Metrics: c.Metrics,
		Report: func() model.Report { return model.Report{} },
		Spaces: func() map[string]model.FreeSpace {
			return map[string]model.FreeSpace{fakecluster.Driver: {Free: &free}}
		},
		Bid: true, BaseDelay: time.Second, MaxDelay: time.Second, Grace: time.Minute,
	})
	c.Go(local.Caches().Run)
	c.Go(s.Run)
}

func TestANodeBidsOnlyForImmediateClaimsThatFit(t *testing.T) {
	for name, want := range map[string]struct {
		mode storagev1.VolumeBindingMode
		free int64
		node string
	}{
		"it fits":               {storagev1.VolumeBindingImmediate, 2 << 30, "a"},
		"it does not fit":       {storagev1.VolumeBindingImmediate, 1 << 20, ""},
		"the scheduler chooses": {storagev1.VolumeBindingWaitForFirstConsumer, 2 << 30, ""},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				class := fakecluster.Class(nil)
				class.VolumeBindingMode = &want.mode
				pvc := fakecluster.Pending("data", "")
				delete(pvc.Annotations, names.SelectedNode)
				pvc.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
				c.Add(class, pvc)
				start(c, want.free)
				c.Pass(2 * recheck)
				if got := c.Claim("data").Selected; got != want.node {
					t.Errorf("the claim is on node %q", got)
				}
			})
		})
	}
}

func TestAVolumeThatNoNodeWillDeleteIsReportedAfterTheGrace(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		start(c, 0)
		for _, node := range []string{"a", "gone"} {
			_, pv := fakecluster.Bound("on-"+node, node)
			pv.Status.Phase = corev1.VolumeReleased
			if node == "gone" {
				pv.Spec.CSI.VolumeAttributes = nil // The fake would answer a request for its creator with any node.
			}
			c.Add(pv)
		}
		c.Pass(time.Minute - time.Second)
		if c.Said("on-gone", names.VolumeFailedDelete) {
			t.Error("it was reported within the grace")
		}
		c.Pass(2 * time.Second)
		if lost, held := c.Said("on-gone", names.VolumeFailedDelete), c.Said("on-a", names.VolumeFailedDelete); !lost || held {
			t.Errorf("reported: the lost volume %t, this node's %t", lost, held)
		}
	})
}
