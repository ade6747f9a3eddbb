package e2e

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

var expendable = classNote("on-node-loss", "Delete")

const shortLoss = "--lost-node-grace=2s"

// claimStays and pvStays report whether an object exists, and nobody has asked to delete it.
func (w *world) claimStays(name string) bool {
	c := w.getClaim(name)
	return c != nil && c.DeletionTimestamp == nil
}

func (w *world) pvStays(name string) bool {
	v := w.getPV(name)
	return v != nil && v.DeletionTimestamp == nil
}

func TestStatefulSetStartsAgainAfterLosingItsNode(t *testing.T) {
	w := newWorld(t, shortLoss)
	w.class(expendable, allowing(w.readyLabel()))
	b, a := w.node("b", "10Gi"), w.node("a", "10Gi", follower)
	a.awaitLabel(w.readyLabel(), true)
	w.statefulSet("web", 1, w.podSpec("", prefers(a)), w.newClaim("data", "1Gi"))
	w.awaitPodOn("web-0", a)
	lost := w.awaitBoundOn("data-web-0", a).Name

	a.powerOff()
	a.remove()
	w.deletePod("web-0") // As the pod garbage collector does within a minute.
	w.awaitPodOn("web-0", b)
	w.awaitBoundOn("data-web-0", b)
	w.awaitNoPV(lost)
	w.awaitEvent("data-web-0", "LostNodeCleanup", a.name)
}

func TestLostNodeRecoveryLeavesAlone(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	w.class(expendable)
	setup, _ := w.startCoordinator()
	gone, notReady, renamed, anywhere := w.node("gone", "10Gi"), w.node("notready", "10Gi"), w.node("renamed", "10Gi"), w.node("anywhere", "10Gi", noTopology)

	kept := map[string]string{
		"other-class": w.bind("other-class", gone, inClass(w.namedClass(w.name+"-other"))),
		"typo":        w.bind("typo", gone, inClass(w.namedClass(w.name+"-typo", classNote("on-node-loss", "delet")))),
		"retained":    w.bind("retained", gone, inClass(w.namedClass(w.name+"-keep", expendable, retained))),
		"switched":    w.bind("switched", gone),
		"static":      w.legacy("static", gone, func(v *pv) { v.Annotations = nil }),
		"not-ready":   w.bind("not-ready", notReady),
		"matched":     w.bind("matched", renamed),
		"no-affinity": w.bind("no-affinity", anywhere, inClass(w.namedClass(w.name+"-free", expendable, followsPod))),
	}
	w.editPV(kept["switched"], retain)
	doomed, released := w.bind("doomed", gone), w.legacy("released", gone)
	keptReleased := w.bind("kept-released", gone, inClass(w.name+"-keep"))
	sentinel := w.bind("sentinel", gone, inClass(w.name+"-keep"))

	// All of it happens while there is no coordinator.
	w.check(setup.Stop(w.ctx))
	for _, n := range []*node{gone, notReady, renamed, anywhere} {
		n.powerOff()
	}
	status := notReady.object()
	status.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionUnknown}}
	must(w.api.CoreV1().Nodes().UpdateStatus(w.ctx, status, metav1.UpdateOptions{}))(w)
	w.bareNode("heir", "10Gi", labelled(w.topologyKey(), "at-renamed"))
	for _, n := range []*node{gone, renamed, anywhere} {
		n.remove()
	}
	w.deleteClaim("released")
	w.deleteClaim("kept-released")
	w.deleteClaim("sentinel")

	coordinator, _ := w.startCoordinator(shortLoss)
	w.awaitNoPV(doomed)
	w.awaitNoPV(released)
	equal(w, "the doomed claim", w.getClaim("doomed"), nil)
	w.awaitEvent("other-class", "NodeLost", gone.name, "on-node-loss=delete")
	w.awaitExplained("pvc/other-class", "NodeLost", gone.name)
	w.awaitMetric(coordinator, metric+"lost_volumes_removed_total", 2)

	// Scans run one at a time and cover every volume, so one that removes the sentinel follows a whole one.
	w.editPV(sentinel, func(v *pv) { v.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete })
	w.awaitNoPV(sentinel)
	for claim, name := range kept {
		equal(w, "claim "+claim+" and its PV stay", []bool{w.claimStays(claim), w.pvStays(name)}, []bool{true, true})
	}
	equal(w, "the retained PV without a claim stays", w.pvStays(keptReleased), true)
	equal(w, "warnings", []int{w.timesSaid("other-class", "NodeLost"), w.timesSaid("not-ready", "NodeLost"), w.timesSaid("matched", "NodeLost")}, []int{1, 0, 0})
}

func TestNodeThatReturnsInTimeLosesNothing(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	w.class(expendable)
	coordinator, proxy := w.startCoordinator("--lost-node-grace=10s")
	a := w.node("a", "10Gi")
	w.bind("data", a)
	a.remove()
	w.awaitMetric(coordinator, metric+"lost_nodes", 1)

	// The coordinator does not even see it return: only its live check can tell.
	defer proxy.HoldWatches("nodes")()
	reads := len(proxy.Requests())
	w.check(w.control.AddNode(w.ctx, a.name, nil))
	looked := func() bool {
		return slices.ContainsFunc(proxy.Requests()[reads:], func(r cluster.Request) bool { return r.Resource == "persistentvolumes" && !r.Watch })
	}
	w.eventually("the grace to pass, and the coordinator to look", looked)

	// A new class brings on the next scan, which starts only once that one has ended.
	reads = len(proxy.Requests())
	w.namedClass(w.name + "-new")
	w.eventually("the coordinator to look again", looked)
	equal(w, "the claim stays", w.claimStays("data"), true)
}

func TestManyLostNodesTripTheBrake(t *testing.T) {
	w := newWorld(t)
	w.class(expendable)
	nodes := []*node{w.bareNode("a", "10Gi"), w.bareNode("b", "10Gi"), w.bareNode("c", "10Gi")}
	volumes := map[*node]string{}
	for _, n := range nodes {
		n.register()
		volumes[n] = w.legacy(n.labels["nick"], n)
	}
	a, b := nodes[0], nodes[1]
	a.remove()
	b.remove()
	coordinator, _ := w.startCoordinator(shortLoss)
	w.awaitEvent("a", "LostNodeBrake", "--lost-node-max-percent")
	w.awaitMetric(coordinator, metric+"lost_node_brake", 1)
	w.awaitEvent("b", "LostNodeBrake")
	equal(w, "both claims stay", []bool{w.claimStays("a"), w.claimStays("b")}, []bool{true, true})

	// One lost node never trips it.
	b.rejoin()
	w.awaitNoPV(volumes[a])
	w.awaitMetric(coordinator, metric+"lost_node_brake", 0)
	equal(w, "the returned node's claim is bound", w.isBound("b"), true)
}
