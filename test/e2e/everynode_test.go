package e2e

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

var (
	everyNode       = note(ours+"every-node", " True")
	allowsEveryNode = classNote("every-node", "Allowed")
)

func TestEveryEligibleNodeGetsACopy(t *testing.T) {
	bothModes(t, func(w *world) {
		w.args = append(w.args, "--capacity-poll-interval=500ms")
		w.class(allowsEveryNode, allowing(w.readyLabel(), "gpu"))
		gpu := labelled("gpu", "true")
		a, b := w.node("a", "10Gi", stableIDs, gpu), w.node("b", "10Gi", stableIDs, gpu)
		full, plain := w.node("full", "1Gi", stableIDs, gpu), w.node("plain", "10Gi", stableIDs)
		name := w.claim("cache", "2Gi", everyNode)
		w.pod("first", "cache", requires(a))
		w.awaitPodOn("first", a)
		a.awaitVolumes(1)
		b.awaitVolumes(1)
		w.awaitEvent("cache", "CopyFailed", full.name, "ResourceExhausted")

		late := w.node("late", "10Gi", stableIDs, gpu)
		w.pod("second", "cache", requires(late))
		w.awaitPodOn("second", late)
		late.awaitVolumes(1)
		keys := sets.New[string]()
		for _, expr := range w.getPV(name).Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions {
			keys.Insert(expr.Key)
		}
		equal(w, "keys in the affinity", sets.List(keys), []string{"gpu", w.topologyKey()})

		w.check(b.driver.DropVolume(b.driver.Volumes()[0].ID))
		b.awaitVolumes(1)
		equal(w, "events of the full node", w.timesSaid("cache", "CopyFailed"), 1)
		full.driver.SetPool(driver.DefaultPool, bytesOf("10Gi"))
		full.awaitVolumes(1)
		equal(w, "creates on the ineligible node", len(plain.creates()), 0)

		late.powerOff()
		w.deletePod("first")
		w.deletePod("second")
		w.deleteClaim("cache")
		w.awaitNoPV(name)
		for _, n := range []*node{a, b, full} {
			n.awaitVolumes(0)
			n.awaitSettled()
		}
		late.serve()
		late.restartSidecar()
		late.awaitVolumes(0)
	})
}

func TestRetainKeepsEveryCopy(t *testing.T) {
	w := newWorld(t)
	w.class(allowsEveryNode, immediate)
	a, away := w.node("a", "10Gi", stableIDs), w.node("away", "10Gi", stableIDs, follower)
	born := w.claim("born", "1Gi", everyNode, inClass(w.namedClass(w.name+"-keep", allowsEveryNode, immediate, retained)))
	switched := w.claim("switched", "1Gi", everyNode)
	w.awaitBound("born")
	w.awaitBound("switched")
	a.awaitVolumes(2)
	away.awaitVolumes(2)
	away.awaitRemembered(switched)

	// The switch to Retain happens while a node is down, and the PV is gone before that is back.
	away.powerOff()
	w.editPV(switched, retain)
	w.deleteClaim("born")
	w.deleteClaim("switched")
	w.deletePV(born)
	w.deletePV(switched)
	away.serve()
	away.restartSidecar()
	for _, n := range []*node{a, away} {
		n.awaitSettled()
		equal(w, "copies on "+n.name, len(n.driver.Volumes()), 2)
	}
}

func TestStrayCopyIsDeletedAndNamed(t *testing.T) {
	w := newWorld(t)
	w.class(allowsEveryNode, immediate)
	a := w.node("a", "10Gi")
	w.claim("cache", "1Gi", everyNode)
	w.awaitBoundOn("cache", a)
	b := w.node("b", "10Gi")
	w.awaitEvent("cache", "CopyIDMismatch", b.name, "same ID")
	w.throughout(aMoment, "the node does not try again", func() bool { return len(b.creates()) == 1 && len(b.driver.Volumes()) == 0 })
	w.awaitBoundOn("cache", a)
}

func TestClassMustAllowEveryNode(t *testing.T) {
	bothModes(t, func(w *world) {
		w.class(immediate)
		a := w.node("a", "10Gi", stableIDs)
		w.claim("cache", "1Gi", everyNode)
		w.awaitEvent("cache", "EveryNodeRefused", "every-node=allowed")
		w.awaitExplained("pvc/cache", "EveryNodeRefused")
		equal(w, "creates", len(a.creates()), 0)

		c := must(w.api.StorageV1().StorageClasses().Get(w.ctx, w.name, metav1.GetOptions{}))(w)
		allowsEveryNode(c)
		must(w.api.StorageV1().StorageClasses().Update(w.ctx, c, metav1.UpdateOptions{}))(w)
		w.awaitBoundOn("cache", a)
	})
}
