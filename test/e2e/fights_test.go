package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// awaitCalm waits until a count of requests has stood still for aWhile, and fails if it has passed most by then.
func (w *world) awaitCalm(what string, count func() int, most int) {
	w.Helper()
	last, since := -1, time.Now()
	w.eventually(what+" to back off", func() bool {
		if now := count(); now != last {
			last, since = now, time.Now()
		}
		return last > most || time.Since(since) > aWhile
	})
	if last > most {
		w.Fatalf("%s: %d requests, and more than %d", what, last, most)
	}
}

func (n *node) counting(resources ...string) func() int {
	return func() (total int) {
		for _, resource := range resources {
			total += len(n.writes(resource))
		}
		return total
	}
}

func TestRefusedPlacementBacksOffAndSaysSo(t *testing.T) {
	w := newWorld(t)
	w.class(immediate)
	a := w.node("a", "100Gi")
	w.node("b", "100Gi", follower)
	allow := a.proxy.Intercept(cluster.Writes("persistentvolumeclaims"), cluster.Forbid)
	const claims = 20
	for i := range claims {
		w.claim(fmt.Sprint("data", i), "1Gi", note(ours+"group", fmt.Sprint(i%2)))
	}
	for i := range claims {
		w.awaitEvent(fmt.Sprint("data", i), "RoutingRefused", "Forbidden")
	}
	w.awaitCalm("placing", a.counting("persistentvolumeclaims"), 8*claims)
	allow()
	for i := range claims {
		w.awaitBound(fmt.Sprint("data", i))
	}
}

func TestWriteThatAdmissionUndoesBacksOffAndSaysSo(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	// Like a webhook that strips unknown labels, and stamps every write.
	allow := a.proxy.Intercept(cluster.Writes("persistentvolumeclaims"), func(rw http.ResponseWriter, r *http.Request, forward http.Handler) {
		stamp := fmt.Sprintf(`{"metadata":{"annotations":{"example.com/stamp":%q}}}`, time.Now())
		r.Body, r.ContentLength = io.NopCloser(strings.NewReader(stamp)), int64(len(stamp))
		forward.ServeHTTP(rw, r)
	})
	w.claim("data", "1Gi", on(a))
	w.awaitEvent("data", "RoutingRefused", "admission undid it")
	w.awaitCalm("routing", a.counting("persistentvolumeclaims"), 8)
	allow()
	w.awaitBoundOn("data", a)
}

func TestFightWithAnotherControllerSlowsDown(t *testing.T) {
	w := newWorld(t)
	w.class()
	leader, a := w.node("leader", "10Gi"), w.node("a", "10Gi", follower)
	w.bind("data", a)
	a.awaitLabel(w.readyLabel(), true)
	w.awaitCalm("labelling and publishing", func() int {
		// These undo whatever has been put right.
		if a.has(w.readyLabel()) {
			a.edit(func(node *corev1.Node) { delete(node.Labels, w.readyLabel()) })
		}
		for _, c := range a.capacities() {
			_ = w.api.StorageV1().CSIStorageCapacities(w.name).Delete(w.ctx, c.Name, metav1.DeleteOptions{}) // It may be gone.
		}
		if w.getClaim("data").Labels[routeLabel] == a.name {
			w.editClaim("data", func(c *pvc) { c.Labels[routeLabel] = leader.name })
		}
		return max(a.counting("nodes")(), a.counting("csistoragecapacities")(), leader.counting("persistentvolumeclaims")())
	}, 16)
	a.awaitLabel(w.readyLabel(), true)
}

func TestNodeThatCannotSendHeartbeatsKeepsItsClaimsUntilItDies(t *testing.T) {
	t.Parallel()
	for name, mute := range map[string]func(*node){
		"refused later": func(n *node) {
			n.start()
			n.w.bind("before", n)
			n.proxy.Intercept(cluster.Writes("leases"), cluster.Forbid)
			n.w.awaitEvent(n.name, "HeartbeatRefused", "Forbidden")
		},
		"refused from the start": func(n *node) {
			n.proxy.Intercept(cluster.Writes("leases"), cluster.Forbid)
			n.start()
			n.w.awaitEvent(n.name, "HeartbeatRefused", "Forbidden")
		},
		"in another namespace": func(n *node) {
			n.args = append(n.args, "--leader-election-namespace=default")
			n.start()
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "--timeout=1m", "--heartbeat-interval=2s", "--rescue-grace=10s")
			w.class()
			leader, muted := w.node("leader", "10Gi"), w.bareNode("muted", "10Gi", follower)
			mute(muted)
			w.awaitEvent(muted.name, "HeartbeatMissing", "namespace "+w.name)
			status := must(w.command("status", "--driver", w.driver))(w)
			equal(w, "status names the cause", strings.Contains(status, "HeartbeatRefused") || strings.Contains(status, "several namespaces"), true)

			w.bind("data", muted)
			w.awaitCalm("withdrawing", leader.counting("nodes"), 4)
			muted.awaitLabel(w.readyLabel(), true)

			muted.powerOff()
			w.claim("stranded", "1Gi", on(muted))
			w.awaitEvent("stranded", "SidecarDown", muted.name)
			equal(w, "what is left", []any{muted.has(w.readyLabel()), len(muted.capacities())}, []any{false, 0})
		})
	}
}

func TestSidecarDoesWithoutACoordinatorWhileAllLeasesAreRefused(t *testing.T) {
	w := newWorld(t, "--heartbeat-interval=1s")
	w.class()
	a := w.bareNode("a", "10Gi")
	allow := a.proxy.Intercept(cluster.Writes("leases"), cluster.Forbid)
	a.start()
	w.bind("unrouted", a)
	w.awaitEvent(a.name, "HeartbeatRefused", "Forbidden")

	allow()
	w.eventually("routing to come back", func() bool {
		return strings.Contains(a.report(), `"ready"`) && !strings.Contains(a.report(), "unrouted")
	})
	w.bind("routed", a)
	equal(w, "the route", w.getClaim("routed").Labels[routeLabel], a.name)
}
