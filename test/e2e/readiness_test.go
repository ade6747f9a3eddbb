package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func (n *node) taintKeys() (keys []string) {
	for _, taint := range n.object().Spec.Taints {
		keys = append(keys, taint.Key)
	}
	return keys
}

func TestReadyLabelFollowsADriverThatHangs(t *testing.T) {
	w := newWorld(t, brisk...)
	a := w.node("a", "10Gi")
	a.awaitLabel(w.readyLabel(), true)
	recovered := a.driver.Inject("Probe", driver.Fault{UntilDeadline: true})
	a.awaitLabel(w.readyLabel(), false)
	_, err := a.sidecar.Get(w.ctx, "/readyz")
	equal(w, "/readyz fails", err != nil, true)
	recovered()
	a.awaitLabel(w.readyLabel(), true)
}

func TestStartupTaintCoversALabelThatTheNodeWasBornWith(t *testing.T) {
	w := newWorld(t, brisk...)
	taint := "not-ready.csi-node-provisioner.io/" + w.driver
	w.class(allowing(w.readyLabel()))
	w.startCoordinator(brisk...)
	a := w.bareNode("a", "10Gi", labelled(w.readyLabel(), "true"), tainted(taint), tainted("example.com/other"), follower)
	impostor := w.bareNode("impostor", "10Gi", labelled(w.readyLabel(), "true"))

	// Without the taint, a label that no driver stands behind is withdrawn.
	impostor.awaitLabel(w.readyLabel(), false)
	equal(w, "the promised label stays", a.has(w.readyLabel()), true)
	w.claim("data", "1Gi")
	w.pod("db", "data")

	// The taint stays until the driver is registered and its capacity published.
	publish := make(chan struct{})
	a.proxy.Intercept(cluster.Writes("csistoragecapacities"), cluster.Hang(publish))
	a.serve()
	a.startSidecar(binary)
	a.awaitReady()
	a.register()
	w.throughout(aMoment, "the taint stays", func() bool { return slices.Contains(a.taintKeys(), taint) })

	// Another taint goes between the sidecar's read and its write, and must not come back.
	a.proxy.Intercept(cluster.Writes("nodes").First(1), func(rw http.ResponseWriter, r *http.Request, forward http.Handler) {
		_ = w.control.UpdateNode(r.Context(), a.name, func(n *corev1.Node) error { n.Spec.Taints = n.Spec.Taints[:1]; return nil })
		forward.ServeHTTP(rw, r)
	})
	close(publish)
	w.awaitPodOn("db", a)
	equal(w, "taints", a.taintKeys(), nil)
	equal(w, "first write", a.writes("nodes")[0].Status, http.StatusConflict)

	// It keeps reconciling, and takes no taint but its own.
	w.check(w.control.Unregister(w.ctx, a.name, w.driver))
	w.bind("later", a)
	a.edit(func(n *corev1.Node) { n.Spec.Taints = a.taints })
	w.throughout(aMoment, "the taint stays while the driver is not registered", func() bool { return len(a.taintKeys()) == 2 })
	a.register()
	w.eventually("only our taint to go", func() bool { return slices.Equal(a.taintKeys(), []string{"example.com/other"}) })
}

func TestClassLabelFollowsThePool(t *testing.T) {
	w := newWorld(t, "--capacity-poll-interval=200ms")
	label := "class.csi-node-provisioner.io/" + w.name
	w.class(allowing(label), parameters(map[string]string{driver.PoolParameter: "fast"}))
	unlabelled := w.namedClass(w.name + "-plain")
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	b.driver.SetPool("fast", bytesOf("10Gi"))
	w.claim("data", "1Gi")
	w.pod("db", "data", prefers(a))
	w.awaitPodOn("db", b)
	equal(w, "labels", []bool{a.has(label), b.has("class.csi-node-provisioner.io/" + unlabelled)}, []bool{false, false})

	a.driver.SetPool("fast", bytesOf("10Gi"))
	a.awaitLabel(label, true)
	version := a.object().ResourceVersion
	a.driver.Inject("GetCapacity", driver.Fault{Code: codes.Internal, Times: 2})
	a.driver.SetPool("fast", 0)
	calls := len(driver.Calls[any](a.driver))
	w.eventually("a few more polls", func() bool { return len(driver.Calls[any](a.driver)) > calls+5 })
	a.driver.SetPool("fast", bytesOf("10Gi"))
	w.throughout(aMoment, "a hiccup moves no label", func() bool { return a.object().ResourceVersion == version })

	a.driver.SetPool("fast", 0)
	a.awaitLabel(label, false)
	w.check(w.api.StorageV1().StorageClasses().Delete(w.ctx, w.name, metav1.DeleteOptions{}))
	b.awaitLabel(label, false)
}

func TestCapacityKeepsUpWithABurstAndStopsWhenItCannotBeHad(t *testing.T) {
	w := newWorld(t, "--capacity-poll-interval=1h")
	w.class()
	a := w.node("a", "10Gi", flags("--rescue-grace=4s", "--timeout=2s"))
	a.awaitCapacity("10Gi")
	var claims []string
	for i := range 5 {
		claims = append(claims, fmt.Sprint("claim", i))
		w.claim(claims[i], "3Gi", on(a))
	}
	var bound []string
	w.eventually("three claims to be bound and two released", func() bool {
		bound = slices.DeleteFunc(slices.Clone(claims), func(c string) bool { return !w.isBound(c) })
		return len(bound) == 3 && len(slices.DeleteFunc(slices.Clone(claims), func(c string) bool { return w.selected(c) != "" })) == 2
	})
	a.awaitCapacity("1Gi")
	w.deleteClaim(bound[0])
	a.awaitCapacity("4Gi")

	recovered := a.driver.Inject("GetCapacity", driver.Fault{UntilDeadline: true})
	w.deleteClaim(bound[1])
	a.awaitCapacity("0")
	recovered()
	a.awaitCapacity("7Gi")
}

func TestCapacityIsAdoptedSurvivesRestartsAndGoesWithTheNode(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.namedClass(w.name+"-now", immediate)
	w.startCoordinator()
	a := w.bareNode("a", "10Gi", follower, flags("--capacity-ownerref-level=1"))
	for name, class := range map[string]string{"csisc-a": w.name, "csisc-duplicate": w.name, "csisc-obsolete": "gone"} {
		w.apply(`{apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, storageClassName: %s, capacity: 1Gi, nodeTopology: {matchLabels: {DRIVER/node: at-a}},
metadata: {namespace: WORLD, name: %s, labels: {csi.storage.k8s.io/drivername: DRIVER, csi.storage.k8s.io/managed-by: external-provisioner-%s}}}`, class, name, a.name)
	}
	pod := w.daemonPod(a)
	a.serve()
	a.register()
	a.sidecar = must(w.control.StartSidecar(w.ctx, cluster.SidecarOptions{Binary: binary, Node: a.name, Socket: a.socket, Namespace: w.name, Pod: pod.Name, HTTP: true, Args: a.args}))(w)
	w.logs[a.name] = a.sidecar.Process

	adopted := a.awaitCapacity("10Gi")
	equal(w, "adopted", strings.HasPrefix(adopted.Name, "csisc-a") || adopted.Name == "csisc-duplicate", true)
	equal(w, "owner", adopted.OwnerReferences[0].UID, pod.OwnerReferences[0].UID)

	w.check(a.sidecar.Stop(w.ctx))
	a.restartSidecar()
	w.bind("data", a)
	equal(w, "object after a restart", a.awaitCapacity("9Gi").UID, adopted.UID)

	a.powerOff()
	a.remove()
	w.eventually("the capacity to go", func() bool { return len(a.capacities()) == 0 })
}

func TestStartingOverEndsOurEventBroadcasters(t *testing.T) {
	w := newWorld(t, "--enable-pprof")
	w.class()
	a := w.node("a", "10Gi", follower)
	broadcasters := func() int {
		return strings.Count(must(a.sidecar.Get(w.ctx, "/debug/pprof/goroutine?debug=2"))(w), "watch.(*Broadcaster).loop")
	}
	before := broadcasters()
	a.driver.Stop()
	a.config.NoClone = true
	a.driver = must(driver.New(a.config))(w)
	a.serve()
	w.eventually("the sidecar to start over", func() bool { return strings.Count(a.sidecar.Log(), `"Serving"`) == 2 })
	// The provisioner library has no way to end its own.
	awaitEqual(w, "event broadcasters", broadcasters, before+1)
}
