package retain

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kept"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

const grace = 10 * time.Second

// start runs a retainer on a view that is full, as a coordinator does.
func start(t *testing.T, c *fakecluster.Cluster, snapshots Snapshots) {
	c.Go(c.View.Caches().Run)
	c.View.Caches().WaitSynced(t.Context())
	c.Go(New(Options{View: c.View, Nodes: c.API.CoreV1().Nodes(), Snapshots: snapshots, Grace: grace, Events: c.Events, Metrics: c.Metrics}).Run)
	c.Pass(2 * gather)
}

func expect(t *testing.T, c *fakecluster.Cluster, node string, protected bool, when string) {
	t.Helper()
	if got := kept.Protected(c.View.Nodes.Get(node)); got != protected {
		t.Errorf("%s, node %s is protected: %t", when, node, got)
	}
}

func deletePV(t *testing.T, c *fakecluster.Cluster, name string) {
	if err := c.API.CoreV1().PersistentVolumes().Delete(t.Context(), name, metav1.DeleteOptions{}); err != nil {
		t.Fatal(err)
	}
}

func TestNodeIsKeptWhileItHasAVolume(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(fakecluster.Node("a"), fakecluster.Node("b"))
		c.Add(fakecluster.Bound("old", "a"))
		start(t, c, nil)
		expect(t, c, "a", true, "at the start")
		expect(t, c, "b", false, "at the start")

		c.Add(fakecluster.Bound("new", "b"))
		c.Pass(2 * gather)
		expect(t, c, "b", true, "with a new volume")

		c.Pass(time.Hour)
		requests := slices.DeleteFunc(c.API.Actions(), func(a clienttesting.Action) bool { return a.GetVerb() == "list" || a.GetVerb() == "watch" })
		if len(requests) != 2 {
			t.Errorf("want one write for each node, got %v", requests)
		}

		deletePV(t, c, "old")
		c.Pass(grace / 2)
		expect(t, c, "a", true, "within the grace")
		c.Pass(grace)
		expect(t, c, "a", false, "after the grace")
	})
}

func TestHandWrittenPVKeepsEveryNodeThatItMayBeOn(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		_, pv := fakecluster.Bound("data", "a")
		pv.Annotations, pv.Spec.CSI.VolumeAttributes = nil, nil
		pv.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values = []string{"a", "b"}
		c.Add(pv, fakecluster.Node("a"), fakecluster.Node("c"))
		start(t, c, nil)
		c.Add(fakecluster.Node("b"))
		c.Pass(2 * gather)
		for node, want := range map[string]bool{"a": true, "b": true, "c": false} {
			expect(t, c, node, want, "by the affinity")
		}
	})
}

func TestReleasedVolumeKeepsItsNodeOnlyIfItStays(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		_, pv := fakecluster.Bound("data", "a")
		pv.Status.Phase = corev1.VolumeReleased
		c.Add(pv, fakecluster.Node("a"))
		start(t, c, nil)
		expect(t, c, "a", false, "at first")
		c.Pass(2 * grace)
		expect(t, c, "a", true, "after the grace")
	})
}

func TestNodeIsKeptForWhatItReportsAndWhileItCannot(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(fakecluster.Node("a"), fakecluster.Heartbeat("a", model.Report{State: model.Ready, Unclaimed: &model.Unclaimed{Count: 1}}))
		c.Add(fakecluster.Node("b"), fakecluster.Heartbeat("b", model.Report{State: model.Stopped}))
		c.Add(fakecluster.Bound("data", "b"))
		start(t, c, nil)
		deletePV(t, c, "data")
		c.Pass(3 * grace)
		expect(t, c, "a", true, "with a volume that has no PV")
		expect(t, c, "b", true, "with its sidecar down")
	})
}

// unlisted is the snapshots of a coordinator that has just started.
type unlisted struct{}

func (unlisted) CountOn(string) int        { return 0 }
func (unlisted) Listed() bool              { return false }
func (unlisted) OnNodeChange(func(string)) {}

func TestNodeIsKeptUntilTheSnapshotsAreListed(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(fakecluster.Node("a"))
		c.Add(fakecluster.Bound("data", "a"))
		start(t, c, unlisted{})
		deletePV(t, c, "data")
		c.Pass(time.Hour)
		expect(t, c, "a", true, "an hour later")
	})
}
