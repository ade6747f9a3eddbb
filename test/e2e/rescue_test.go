package e2e

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

func TestClaimOnANodeThatDoesNotExistIsReleased(t *testing.T) {
	w := newWorld(t, "--coordinator=false", "--rescue-grace=1h")
	w.class()
	w.claim("unseen", "1Gi", note(selectedNode, "never/was"))
	coordinator, _ := w.startCoordinator("--rescue-grace=1h")
	w.awaitReleased("unseen")
	w.awaitEvent("unseen", "NodeGone", "never/was")

	// The last storage node goes, with the only sidecar.
	last := w.node("last", "10Gi")
	last.powerOff()
	w.claim("data", "1Gi", on(last))
	last.remove()
	w.awaitReleased("data")
	w.awaitEvent("data", "NodeGone", last.name)

	w.claim("blank", "1Gi", note(selectedNode, ""), note("volume.kubernetes.io/storage-provisioner", w.driver))
	w.awaitReleased("blank")
	w.awaitMetric(coordinator, metric+"rescues_total", 3)
}

func TestClaimOnADriverlessNodeIsReleasedAfterTheGrace(t *testing.T) {
	const grace = 17 * time.Second // A busy machine can take most of that to start a sidecar.
	w := newWorld(t, "--rescue-grace="+grace.String())
	w.class()
	w.node("a", "10Gi")
	// A leftover topology label is no sign of a driver.
	never, late := w.bareNode("never", "10Gi", labelled(w.topologyKey(), "at-never")), w.bareNode("late", "10Gi")
	created := time.Now()
	w.claim("stranded", "1Gi", on(never))
	w.claim("guarded", "1Gi", on(never), inClass(w.namedClass(w.name+"-guarded", allowing(w.readyLabel()))))
	w.claim("served", "1Gi", on(late))
	w.awaitHandedOver("served")
	late.start()
	w.awaitBoundOn("served", late)

	w.awaitReleased("stranded")
	equal(w, "the claim has waited out the grace", time.Since(created) >= grace, true)
	w.awaitEvent("stranded", "NoDriver", never.name, "allowedTopologies", "--enable-capacity")
	equal(w, "advice for a guarded class", strings.Contains(w.awaitEvent("guarded", "NoDriver"), "allowedTopologies"), false)
	equal(w, "releases", w.timesSaid("stranded", "NoDriver")+w.timesSaid("served", "NoDriver"), 1)
}

func TestDeadNodeIsWithdrawnAndRestored(t *testing.T) {
	t.Parallel()
	for _, role := range []string{"follower", "coordinator"} {
		t.Run(role, func(t *testing.T) {
			w := newWorld(t, brisk...)
			classLabel := "class.csi-node-provisioner.io/" + w.name
			w.class(allowing(classLabel))
			a := w.node("a", "10Gi")
			w.eventually("a coordinator", func() bool { return w.coordinator() == "node/"+a.name })
			victim, survivor := w.node("b", "10Gi"), a
			if role == "coordinator" {
				victim, survivor = a, victim
			}
			victim.awaitLabel(classLabel, true)
			victim.awaitCapacity("10Gi")

			victim.powerOff()
			w.claim("data", "1Gi")
			w.pod("db", "data", prefers(victim))
			w.awaitPodOn("db", survivor)
			w.awaitEvent("data", "SidecarDown", victim.name, "no heartbeat")
			equal(w, "what is left", []any{victim.has(w.readyLabel()), victim.has(classLabel), len(victim.capacities())}, []any{false, false, 0})
			equal(w, "kubelet's label", victim.object().Labels[w.topologyKey()], victim.config.Topology[w.topologyKey()])

			victim.serve()
			victim.restartSidecar()
			victim.awaitLabel(w.readyLabel(), true)
			victim.awaitLabel(classLabel, true)
			victim.awaitCapacity("10Gi")
		})
	}
}

func TestStoppedSidecarThatDoesNotReturnIsWithdrawn(t *testing.T) {
	w := newWorld(t, "--rescue-grace=2s", "--heartbeat-interval=1h")
	w.class()
	w.node("a", "10Gi")
	b := w.node("b", "10Gi", follower)
	b.awaitCapacity("10Gi")
	w.check(b.sidecar.Stop(w.ctx))
	w.claim("data", "1Gi", on(b))
	w.awaitEvent("data", "SidecarDown", b.name, "stopped")
	equal(w, "capacity objects", len(b.capacities()), 0)
}

func TestAPIOutageReleasesNothing(t *testing.T) {
	// A node counts as dead after 15s of silence. The outage is longer than that, and than the grace.
	w := newWorld(t, "--timeout=10m", "--heartbeat-interval=5s", "--rescue-grace=15s")
	w.class()
	nodes := []*node{w.node("a", "10Gi"), w.node("b", "10Gi")}
	var releases []func()
	for _, n := range nodes {
		awaitCall, release := n.hold("CreateVolume", false)
		w.claim(n.labels["nick"], "1Gi", on(n))
		awaitCall()
		releases = append(releases, release)
	}
	capacity := nodes[1].awaitCapacity("10Gi")
	untouched := func() bool {
		return !slices.ContainsFunc(nodes, func(n *node) bool { return w.selected(n.labels["nick"]) != n.name || !n.has(w.readyLabel()) })
	}

	for _, n := range nodes {
		n.proxy.Cut()
	}
	w.slowly(20*time.Second, "nothing changes in the outage", untouched)
	// The coordinator is back well before the other node.
	w.check(nodes[0].proxy.Restore())
	w.slowly(5*time.Second, "the coordinator waits for the node", untouched)
	w.check(nodes[1].proxy.Restore())

	for i, n := range nodes {
		releases[i]()
		w.awaitBoundOn(n.labels["nick"], n)
	}
	equal(w, "capacity object", nodes[1].awaitCapacity("9Gi").UID, capacity.UID)
	equal(w, "rescues", w.timesSaid("a", "SidecarDown")+w.timesSaid("b", "SidecarDown"), 0)
}

func TestCoordinatorWithAStaleViewReleasesNothing(t *testing.T) {
	w := newWorld(t, "--coordinator=false", "--heartbeat-interval=1s", "--timeout=1m")
	w.class()
	coordinator, proxy := w.startCoordinator("--rescue-grace=1s")
	a := w.node("a", "10Gi")
	w.bind("first", a)
	defer proxy.HoldWatches("leases")()
	defer proxy.HoldWatches("nodes")()
	before := len(proxy.Requests())

	// To the coordinator, one node has fallen silent and the other does not exist.
	awaitCall, release := a.hold("CreateVolume", false)
	defer release()
	w.claim("on-silent", "1Gi", on(a))
	b := w.bareNode("b", "10Gi")
	w.claim("on-unseen", "1Gi", on(b))
	awaitCall()
	for _, path := range []string{"/leases/" + w.driver + "-node-" + a.name, "/nodes/" + b.name} {
		w.eventually("the coordinator to read "+path, func() bool {
			return slices.ContainsFunc(proxy.Requests()[before:], func(r cluster.Request) bool {
				return r.Method == http.MethodGet && strings.HasSuffix(r.Path, path)
			})
		})
	}
	w.awaitDrained(coordinator, "rescue", 0)
	equal(w, "the claims' nodes", []string{w.selected("on-silent"), w.selected("on-unseen")}, []string{a.name, b.name})
	equal(w, "the silent node's label", a.has(w.readyLabel()), true)
}

func TestNodesOfAnotherProvisionerAreLeftAlone(t *testing.T) {
	w := newWorld(t, "--rescue-grace=1s")
	w.class()
	a, theirs := w.node("a", "10Gi"), w.bareNode("theirs", "10Gi")
	theirs.register()
	const theirCapacity = `{apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, storageClassName: WORLD, capacity: 1Gi, nodeTopology: {matchLabels: {DRIVER/node: at-theirs}},
metadata: {namespace: WORLD, name: csisc-theirs, labels: {csi.storage.k8s.io/drivername: DRIVER, csi.storage.k8s.io/managed-by: external-provisioner-%s}}}`
	w.apply(theirCapacity, theirs.name)
	w.claim("data", "1Gi", on(theirs))
	w.bind("ours", a)
	w.awaitHandedOver("data")
	version := w.getClaim("data").ResourceVersion
	w.throughout(aWhile, "their claim and capacity stay", func() bool { return w.getClaim("data").ResourceVersion == version && len(theirs.capacities()) == 1 })

	// Upgraded, the node serves the claim.
	theirs.start()
	w.awaitBoundOn("data", theirs)

	// Back on their provisioner, it is theirs again as soon as they publish capacity.
	w.check(theirs.sidecar.Stop(w.ctx))
	w.eventually("our capacity to be withdrawn", func() bool { return len(theirs.capacities()) == 0 })
	w.apply(theirCapacity, theirs.name)
	w.claim("again", "1Gi", on(theirs))
	w.eventually("the heartbeat to be forgotten", func() bool {
		_, err := w.api.CoordinationV1().Leases(w.name).Get(w.ctx, w.driver+"-node-"+theirs.name, metav1.GetOptions{})
		return err != nil
	})
	equal(w, "their claim and capacity", []any{w.selected("again"), len(theirs.capacities())}, []any{theirs.name, 1})
}
