package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

var expendable = classNote("on-node-loss", "Delete")

const shortLoss = "--lost-node-grace=2s"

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
		"no-affinity": w.bind("no-affinity", anywhere),
	}
	w.editPV(kept["switched"], retain)
	doomed, released := w.bind("doomed", gone), w.legacy("released", gone)
	keptReleased := w.bind("kept-released", gone, inClass(w.name+"-keep"))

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

	coordinator, _ := w.startCoordinator(shortLoss)
	w.awaitNoPV(doomed)
	w.awaitNoPV(released)
	equal(w, "the doomed claim", w.getClaim("doomed"), nil)
	w.awaitEvent("other-class", "NodeLost", gone.name, "on-node-loss=delete")
	w.awaitExplained("pvc/other-class", "NodeLost", gone.name)
	w.throughout(aWhile, "everything else stays", func() bool {
		for claim, name := range kept {
			if c, v := w.getClaim(claim), w.getPV(name); c == nil || c.DeletionTimestamp != nil || v == nil || v.DeletionTimestamp != nil {
				return false
			}
		}
		return w.getPV(keptReleased) != nil
	})
	equal(w, "warnings", []int{w.timesSaid("other-class", "NodeLost"), w.timesSaid("not-ready", "NodeLost"), w.timesSaid("matched", "NodeLost")}, []int{1, 0, 0})
	w.awaitMetric(coordinator, metric+"lost_volumes_removed_total", 2)
}

func TestNodeThatReturnsInTimeLosesNothing(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	w.class(expendable)
	coordinator, proxy := w.startCoordinator("--lost-node-grace=15s")
	a := w.node("a", "10Gi")
	w.bind("data", a)
	a.remove()
	w.awaitMetric(coordinator, metric+"lost_nodes", 1)

	// The coordinator does not even see it return: only its live check can tell.
	defer proxy.HoldWatches("nodes")()
	reads := len(proxy.Requests())
	w.check(w.control.AddNode(w.ctx, a.name, nil))
	w.eventually("the grace to pass, and the coordinator to look", func() bool {
		return slices.ContainsFunc(proxy.Requests()[reads:], func(r cluster.Request) bool { return r.Resource == "persistentvolumes" && !r.Watch })
	})
	w.throughout(aWhile, "the claim stays", func() bool {
		c := w.getClaim("data")
		return c != nil && c.DeletionTimestamp == nil
	})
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
	w.throughout(aWhile, "both claims stay", func() bool { return w.getClaim("a") != nil && w.getClaim("b") != nil })

	// One lost node never trips it.
	b.rejoin()
	w.awaitNoPV(volumes[a])
	w.awaitMetric(coordinator, metric+"lost_node_brake", 0)
	equal(w, "the returned node's claim is bound", w.isBound("b"), true)
}
