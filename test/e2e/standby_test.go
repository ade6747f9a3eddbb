package e2e

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/workqueue"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// leaderAndStandby adds two nodes, and returns once they hold those roles.
func (w *world) leaderAndStandby() (leader, standby *node) {
	w.Helper()
	leader = w.node("leader", "10Gi")
	w.eventually("a coordinator", func() bool { return w.coordinator() == "node/"+leader.name })
	standby = w.node("standby", "10Gi")
	w.eventually("a standby", func() bool { return w.standby() == "node/"+standby.name })
	return leader, standby
}

// starve lets a process run for 5ms in each second, until the test ends.
func (w *world) starve(p *cluster.Process) (relent func()) {
	ctx, stop := context.WithCancel(w.ctx)
	var starving sync.WaitGroup
	relent = func() { stop(); starving.Wait(); _ = p.Thaw() }
	w.Cleanup(relent)
	starving.Go(func() {
		wait.UntilWithContext(ctx, func(context.Context) {
			_ = p.Thaw() // It may have exited.
			<-time.After(5 * time.Millisecond)
			_ = p.Freeze()
		}, time.Second)
	})
	return relent
}

func (n *node) watchesEveryClaim() bool {
	return slices.ContainsFunc(n.proxy.Requests(), func(r cluster.Request) bool {
		return r.Watch && r.Resource == "persistentvolumeclaims" && r.Query.Get("labelSelector") == ""
	})
}

func reads(resource string) cluster.Matcher {
	return func(r *http.Request) bool {
		return r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, "/"+resource)
	}
}

func TestStandbyRoutesAndPlacesWhileTheLeaseIsStillHeld(t *testing.T) {
	t.Parallel()
	for name, strike := range map[string]func(leader *node){
		"killed": func(leader *node) { leader.sidecar.Kill() },
		"frozen": func(leader *node) { leader.w.check(leader.sidecar.Freeze()) },
		"blind":  func(leader *node) { leader.w.Cleanup(leader.proxy.HoldWatches("persistentvolumeclaims")) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "--heartbeat-interval=1h") // No Lease expires.
			w.class()
			now := inClass(w.namedClass(w.name+"-now", immediate))
			leader, _ := w.leaderAndStandby()
			healthy := w.node("healthy", "100Gi")
			w.bind("origin", healthy)
			strike(leader)

			w.claim("selected", "1Gi", on(healthy))
			w.claim("immediate", "1Gi", now)
			w.claim("data", "1Gi")
			w.claim("clone", "1Gi", cloneOf("origin"))
			w.pod("db", "data clone", prefers(leader))
			for _, claim := range []string{"selected", "immediate", "data", "clone"} {
				w.awaitBoundOn(claim, healthy)
			}
			w.awaitPodOn("db", healthy)
			equal(w, "a third process with cluster-wide caches", healthy.watchesEveryClaim(), false)
		})
	}
}

func TestStandbyTakesOverFromABlindCoordinatorWithoutListingAgain(t *testing.T) {
	w := newWorld(t, "--heartbeat-interval=1h")
	w.class()
	leader, standby := w.leaderAndStandby()
	w.contains(must(w.command("status", "--driver", w.driver))(w), "Standby:", "node/"+standby.name)
	defer leader.proxy.HoldWatches("persistentvolumeclaims")()
	w.bind("first", standby)
	lists := standby.requestsAbout("csinodes")

	for i := 0; w.coordinator() != "node/"+standby.name; i++ {
		w.bind(fmt.Sprint("next", i), standby, func(c *pvc) { c.Spec.Resources.Requests = sized("1Mi") })
		if i > 60 {
			w.Fatal("the standby never took over")
		}
	}
	w.awaitEvent(standby.name, "CoordinatorReplaced", leader.name)
	equal(w, "requests for CSINodes", standby.requestsAbout("csinodes"), lists)
}

func TestStandbyDoesNotRepeatTheWritesOfABusyCoordinator(t *testing.T) {
	w := worldFor(t, "--kube-api-qps=100") // Alone, as the standby rightly steps in if other tests keep the coordinator from the CPU.
	w.class()
	leader, standby := w.leaderAndStandby()
	// The coordinator's writes are let through at a pace that keeps most claims waiting for several seconds.
	pace := rate.NewLimiter(20, 1)
	leader.proxy.Intercept(cluster.Writes("persistentvolumeclaims"), func(rw http.ResponseWriter, r *http.Request, forward http.Handler) {
		if pace.Wait(r.Context()) == nil {
			forward.ServeHTTP(rw, r)
		}
	})
	const claims = 80
	w.inParallel(claims, func(i int) { w.claim(fmt.Sprint("data", i), "1Mi", on(standby)) })
	for i := range claims {
		w.awaitBound(fmt.Sprint("data", i))
	}
	if writes := len(leader.writes("persistentvolumeclaims")) + len(standby.writes("persistentvolumeclaims")); writes > claims*3/2 {
		w.Errorf("%d claims took %d writes", claims, writes)
	}
}

func (w *world) inParallel(count int, do func(i int)) {
	workqueue.ParallelizeUntil(w.ctx, 8, count, do)
}

func TestStarvedCoordinatorResigns(t *testing.T) {
	w := newWorld(t, "--heartbeat-interval=1h")
	w.class()
	leader, standby := w.leaderAndStandby()
	relent := w.starve(leader.sidecar.Process)
	w.bind("data", standby)
	w.eventually("the coordinator to resign", func() bool { return strings.Contains(leader.sidecar.LogTail(100), "starved of CPU") })
	// Starved, its write of the Lease may time out. The Lease then expires, which at this interval takes an hour.
	relent()
	w.eventually("the standby to take over", func() bool { return w.coordinator() == "node/"+standby.name })
	w.awaitEvent(leader.name, "CoordinatorResigned", "starved of CPU")
}

func TestCoordinatorThatCannotSyncResigns(t *testing.T) {
	w := newWorld(t, brisk...)
	w.class()
	sick := w.bareNode("sick", "10Gi")
	sick.proxy.Intercept(reads("pods"), cluster.Hang(nil))
	sick.start()
	w.eventually("a coordinator", func() bool { return w.coordinator() == "node/"+sick.name })
	healthy := w.node("healthy", "10Gi")
	w.bind("data", healthy)
	w.awaitEvent(sick.name, "CoordinatorResigned", "cannot list or watch Pod")
	w.eventually("a successor", func() bool { return w.coordinator() == "node/"+healthy.name })
}

func TestRevokedPermissionTurnsItsFeatureOffUntilItIsBack(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.usePeerRBAC("get, list, watch, create, update")
	allowPods := func(verbs string) {
		w.apply(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: WORLD-pods}, rules: [{apiGroups: [""], resources: [pods], verbs: [%s]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: WORLD-pods},
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: WORLD-pods}, subjects: [{kind: ServiceAccount, name: default, namespace: WORLD}]}`, verbs)
		w.eventually("the role to take effect", func() bool {
			_, err := must(kubernetes.NewForConfig(w.account))(w).CoreV1().Pods(w.name).List(w.ctx, metav1.ListOptions{})
			return (err == nil) == strings.Contains(verbs, "list")
		})
	}
	allowPods("get, list, watch")
	leader, standby := w.leaderAndStandby()
	last := w.node("last", "10Gi")
	allowPods("get")
	w.check(leader.sidecar.Stop(w.ctx))
	w.check(standby.sidecar.Stop(w.ctx))

	w.bind("data", last)
	w.awaitEvent(last.name, "PermissionRevoked", "list, watch on pods")
	w.eventually("the report to name it", func() bool { return strings.Contains(last.report(), "watch on pods") })
	allowPods("get, list, watch")
	w.eventually("the feature to come back", func() bool { return !strings.Contains(last.report(), "watch on pods") })
}

func TestRescueGoesOnUnderACoordinatorThatKeepsRestarting(t *testing.T) {
	t.Parallel()
	for name, stop := range map[string]func(*world, *cluster.Process){
		"killed":  func(_ *world, p *cluster.Process) { p.Kill() },
		"stopped": func(w *world, p *cluster.Process) { w.check(p.Stop(w.ctx)) },
	} {
		t.Run(name, func(t *testing.T) {
			// No life of the only candidate is as long as the grace, or as three heartbeats.
			w := newWorld(t, "--heartbeat-interval=5s", "--rescue-grace=15s")
			w.class()
			leader, dead, alive := w.node("leader", "10Gi"), w.node("dead", "10Gi", follower), w.node("alive", "10Gi", follower)
			dead.awaitLabel(w.readyLabel(), true)
			w.bind("before", dead)
			dead.powerOff()
			w.claim("silent", "1Gi", on(dead))
			w.claim("driverless", "1Gi", on(w.bareNode("bare", "10Gi")))

			rescued := func() bool { return w.selected("silent")+w.selected("driverless") == "" }
			w.eventually("both claims to be rescued", func() bool {
				stop(w, leader.sidecar.Process)
				leader.restartSidecar()
				return w.poll(6*time.Second, rescued)
			})
			equal(w, "withdrawals of the live node", strings.Contains(leader.sidecar.Log(), `node="`+alive.name+`"`), false)
		})
	}
}
