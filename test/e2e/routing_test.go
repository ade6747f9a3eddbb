package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

func TestSidecarReceivesNothingOfOtherNodes(t *testing.T) {
	w := newWorld(t)
	w.class()
	busy := w.node("busy", "100Gi")
	for i := range 10 {
		w.claim(fmt.Sprint("before", i), "1Gi", on(busy))
	}
	quiet := w.node("quiet", "10Gi", follower)
	for i := range 10 {
		w.bind(fmt.Sprint("after", i), busy)
	}
	for _, r := range quiet.proxy.Requests() {
		if r.Resource == "persistentvolumes" || r.Resource == "persistentvolumeclaims" {
			equal(w, "selector", r.Query.Get("labelSelector"), routeLabel+" in ("+quiet.name+",EveryNode)")
		}
		if r.Resource == "nodes" && r.Watch {
			equal(w, "selector", r.Query.Get("fieldSelector"), "metadata.name="+quiet.name)
		}
	}
	equal(w, "watches on claims", quiet.requestsAbout("persistentvolumeclaims") > 0, true)
}

func TestUpgradeLabelsOldVolumesOnlyWhenTheyNeedTheirNode(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.bareNode("a", "10Gi")
	var old []string
	for i := range 5 {
		old = append(old, w.legacy(fmt.Sprint("old", i), a))
	}
	a.start()
	w.bind("new", a)
	equal(w, "writes to claims and PVs", []int{len(a.writes("persistentvolumeclaims")), len(a.writes("persistentvolumes"))}, []int{1, 1})

	w.deleteClaim("old0")
	w.awaitNoPV(old[0])
	a.awaitVolumes(5)
	equal(w, "labels on the rest", w.getPV(old[1]).Labels, nil)

	unprotected := w.legacy("unprotected", a, func(v *pv) { v.Finalizers = nil })
	w.eventually("an old PV to get its finalizer", func() bool { return slices.Contains(w.getPV(unprotected).Finalizers, volumeFinalizer) })
}

func TestCopiedLabelDoesNoHarmAndIsCorrected(t *testing.T) {
	w := newWorld(t)
	w.class()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi", follower)
	copied := func(c *pvc) { c.Labels = map[string]string{routeLabel: b.name} }
	name := w.bind("selected", a, copied, note(ours+"gang", "selected,../absent,"))
	w.claim("unselected", "1Gi", copied)
	w.awaitReleased("unselected")

	w.editClaim("selected", copied)
	w.editPV(name, func(v *pv) { v.Labels[routeLabel] = b.name })
	w.eventually("the labels to be corrected", func() bool {
		return w.getClaim("selected").Labels[routeLabel] == a.name && w.getPV(name).Labels[routeLabel] == a.name
	})
	equal(w, "what the other node did", len(b.creates())+b.requestsAbout("selected")+b.requestsAbout(name), 0)
}

func TestRoutingWritesOnceAndAfterKubernetesHas(t *testing.T) {
	w := newWorld(t)
	w.class()
	_, proxy := w.startCoordinator()
	a := w.node("a", "100Gi", follower)
	const pods = 8
	for i := range pods {
		w.claim(fmt.Sprint("data", i), "1Gi")
		w.claim(fmt.Sprint("logs", i), "1Gi")
		w.pod(fmt.Sprint("db", i), fmt.Sprint("data", i, " logs", i))
	}
	for i := range pods {
		w.awaitPodOn(fmt.Sprint("db", i), a)
		for _, e := range w.events(fmt.Sprint("db", i), "FailedScheduling") {
			equal(w, "a conflict in "+e.Message, strings.Contains(e.Message, "has been modified"), false)
		}
	}
	landed := slices.DeleteFunc(proxy.Requests(), func(r cluster.Request) bool {
		return r.Resource != "persistentvolumeclaims" || r.Method == http.MethodGet || r.Status != http.StatusOK
	})
	equal(w, "routing writes", len(landed), 2*pods)
}

func TestCleanHandoverDoesNotWaitForTheLeaseToExpire(t *testing.T) {
	w := newWorld(t, "--heartbeat-interval=1h")
	w.class()
	a := w.node("a", "10Gi")
	w.eventually("a coordinator", func() bool { return w.coordinator() == "node/"+a.name })
	b := w.node("b", "10Gi")
	w.awaitMetric(a.sidecar, metric+"coordinator", 1)
	w.awaitMetric(b.sidecar, metric+"coordinator", 0)
	w.check(a.sidecar.Stop(w.ctx))
	w.bind("data", b)
	w.awaitMetric(b.sidecar, metric+"coordinator", 1)
}

func TestWithoutACoordinatorDeletesGoOnAndNothingIsDropped(t *testing.T) {
	w := newWorld(t, "--heartbeat-interval=2s", "--coordinator=false")
	w.class()
	coordinator, _ := w.startCoordinator("--heartbeat-interval=2s")
	a := w.node("a", "10Gi")
	name := w.bind("old", a)
	w.awaitMetric(a.sidecar, metric+"coordinator_present", 1)

	coordinator.Kill()
	w.claim("new", "1Gi", on(a))
	w.deleteClaim("old")
	w.awaitNoPV(name)
	w.awaitMetric(a.sidecar, metric+"coordinator_present", 0)
	w.awaitEvent(a.name, "NoCoordinator", w.driver)

	w.startCoordinator()
	w.awaitBoundOn("new", a)
}

func TestCoordinatorsOwnHeartbeatComesBackIfDeleted(t *testing.T) {
	w := newWorld(t, brisk...)
	w.class()
	a := w.node("a", "10Gi")
	w.bind("before", a)
	w.eventually("the report to be up to date", func() bool { return strings.Contains(a.report(), `"volumes":1`) })
	w.check(w.api.CoordinationV1().Leases(w.name).Delete(w.ctx, w.driver+"-node-"+a.name, metav1.DeleteOptions{}))
	w.bind("after", a)
}

func TestTwoCoordinatorsDoNoHarm(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	w.class(immediate)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	// The first will not renew, and so not notice its successor, for most of an hour.
	first, _ := w.startCoordinator("--heartbeat-interval=1h")
	w.awaitMetric(first, metric+"coordinator", 1)
	w.check(w.api.CoordinationV1().Leases(w.name).Delete(w.ctx, w.driver+"-coordinator", metav1.DeleteOptions{}))
	second, _ := w.startCoordinator()
	w.awaitMetric(second, metric+"coordinator", 1)

	for i := range 10 {
		w.claim(fmt.Sprint("claim", i), "1Gi")
	}
	for i := range 10 {
		w.awaitBound(fmt.Sprint("claim", i))
	}
	equal(w, "creates", len(a.creates())+len(b.creates()), 10)
	w.awaitMetric(first, metric+"coordinator", 1)
}

// This runs with the default timers.
func TestIdleNodeMakesAtMostSixRequestsAMinute(t *testing.T) {
	w := newWorld(t, "--enable-resize", "--snapshot-orphan-sweep-interval=0") // It would find other tests' snapshots.
	w.class(allowing(w.readyLabel()))
	leader, other := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("data", other)
	other.awaitCapacity("9Gi")
	var start time.Time
	requests := func(n *node) int {
		return len(slices.DeleteFunc(n.proxy.Requests(), func(r cluster.Request) bool { return r.Time.Before(start) }))
	}
	w.eventually("the nodes to be idle", func() bool {
		start = time.Now().Add(-4 * time.Second)
		return requests(leader)+requests(other) == 0
	})
	start = time.Now()
	defer func() {
		for _, r := range slices.Concat(leader.proxy.Requests(), other.proxy.Requests()) {
			if w.Failed() && r.Time.After(start) {
				w.Log(r.Time.Sub(start), r.Method, r.Path, r.Status)
			}
		}
	}()
	w.slowly(time.Minute, "each has made at most 6 requests", func() bool { return requests(leader) <= 6 && requests(other) <= 6 })
	equal(w, "heartbeats go on", requests(other) >= 3, true)
}
