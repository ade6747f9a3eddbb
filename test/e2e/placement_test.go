package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// guards are the two ways in which the scheduler can hear of a node's refusal.
var guards = map[string]func(*world){
	"capacity": func(w *world) { w.class(); w.trackCapacity() },
	"class label": func(w *world) {
		w.class(allowing("class.csi-node-provisioner.io/" + w.name))
		w.args = append(w.args, "--enable-capacity=false")
	},
}

func eachGuard(t *testing.T, test func(w *world)) {
	t.Parallel()
	for name, guard := range guards {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			guard(w)
			test(w)
		})
	}
}

func (n *node) awaitAdvertised() {
	n.w.eventually(n.name+" to be on offer", func() bool { return len(n.capacities()) > 0 || n.has("class.csi-node-provisioner.io/"+n.w.name) })
}

func TestPodsClaimsAreMadeAllOrNothing(t *testing.T) {
	eachGuard(t, func(w *world) {
		large, small := w.node("large", "30Gi"), w.node("small", "10Gi", follower)
		small.awaitAdvertised()
		w.claim("data", "8Gi")
		w.claim("logs", "8Gi")
		w.pod("db", "data logs", prefers(small))
		w.awaitPodOn("db", large)
		w.awaitBoundOn("data", large)
		w.awaitBoundOn("logs", large)
		w.awaitEvent("data", "ProvisioningFailed", small.name, "other claims of its pod")
		small.awaitVolumes(0)
		equal(w, "PVs written by the small node", len(small.writes("persistentvolumes")), 0)
	})
}

func TestGangIsRescheduledWholeDespiteAConflict(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.trackCapacity()
	large, small := w.node("large", "30Gi"), w.node("small", "10Gi", follower)
	small.proxy.Intercept(cluster.Writes("persistentvolumeclaims").First(1), cluster.Conflict)
	small.awaitAdvertised()
	w.claim("data", "8Gi")
	w.claim("logs", "8Gi")
	w.pod("db", "data logs", prefers(small))
	w.awaitPodOn("db", large)
	for _, claim := range []string{"data", "logs"} {
		if w.timesSaid(claim, "PodIncomplete") > 0 {
			w.Fatalf("claim %s was left for the coordinator to reschedule", claim)
		}
	}
	w.awaitEvent("data", "ProvisioningFailed", small.name)
	w.awaitEvent("logs", "ProvisioningFailed", small.name)
}

func TestNodeThatRefusesWhatItAdvertisedIsNotChosenAgain(t *testing.T) {
	eachGuard(t, func(w *world) {
		honest, liar := w.node("honest", "100Gi"), w.node("liar", "100Gi")
		liar.driver.Inject("CreateVolume", driver.Fault{Code: codes.ResourceExhausted})
		liar.awaitAdvertised()
		w.claim("data", "10Gi")
		w.pod("db", "data", prefers(liar))
		w.awaitPodOn("db", honest)
		if attempts := len(liar.creates()); attempts < 1 || attempts > 2 {
			w.Errorf("the node was tried %d times", attempts)
		}
		for _, c := range liar.capacities() {
			equal(w, "advertised", c.Capacity.Value(), bytesOf("10Gi")-1)
		}
	})
}

func TestNoPVIsWrittenWhileAMateFails(t *testing.T) {
	w := newWorld(t, "--retry-interval-max=1s")
	w.class()
	a := w.node("a", "10Gi")
	w.claim("data", "1Gi")
	logs := w.claim("logs", "1Gi")
	mended := a.driver.Inject("CreateVolume", driver.Fault{Code: codes.Internal, Match: func(r any) bool { return r.(*csi.CreateVolumeRequest).GetName() == logs }})
	w.pod("db", "data logs")
	w.awaitEvent("data", "ProvisioningFailed", "waiting for the volume of claim logs")
	a.sidecar.Kill()
	failures := w.timesSaid("data", "ProvisioningFailed")
	a.restartSidecar()
	w.eventually("the new sidecar to try twice", func() bool { return w.timesSaid("data", "ProvisioningFailed") >= failures+2 })
	equal(w, "PVs written", len(a.writes("persistentvolumes")), 0)
	mended()
	w.awaitPodOn("db", a)
	equal(w, "volumes", len(a.driver.Volumes()), 2)
}

func TestClaimThatOvertakesItsPodStillGetsItsGang(t *testing.T) {
	w := newWorld(t)
	w.class()
	_, proxy := w.startCoordinator()
	a := w.node("a", "10Gi", follower)
	w.bind("first", a)
	catchUp := proxy.HoldWatches("pods")
	w.claim("data", "1Gi")
	w.claim("logs", "1Gi")
	w.pod("db", "data logs")
	w.awaitHandedOver("logs")
	catchUp()
	w.awaitPodOn("db", a)
	equal(w, "gang", w.getClaim("data").Annotations[ours+"gang"], "data,logs")
}

func TestLargeGangCostsFewReads(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.startCoordinator("--coordinator-api-qps=5")
	a := w.node("a", "100Gi", follower)
	var claims []string
	for i := range 16 {
		claims = append(claims, fmt.Sprint("disk", i))
		w.claim(claims[i], "1Gi")
	}
	w.pod("vm", strings.Join(claims, " "))
	w.awaitPodOn("vm", a)
	if reads := a.requestsAbout("/disk"); reads > len(claims)*len(claims) {
		w.Errorf("%d claims took %d reads", len(claims), reads)
	}
	if reads := a.requestsAbout("/persistentvolumes/"); reads > 2*len(claims) {
		w.Errorf("%d claims took %d reads of PVs", len(claims), reads)
	}
}

func TestPodWhoseClaimsAreHalfSelectedIsFreed(t *testing.T) {
	w := newWorld(t)
	w.class()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.pod("db", "data logs", requires(b))
	w.claim("logs", "1Gi")
	w.eventually("the scheduler to have seen the pod", func() bool { return len(w.events("db", "FailedScheduling")) > 0 })
	w.claim("data", "1Gi", on(a))
	w.awaitEvent("data", "PodIncomplete", a.name)
	w.awaitPodOn("db", b)
	equal(w, "creates on the wrong node", len(a.creates()), 0)
}

func TestClaimIsNotHeldUpByBoundOrForeignMates(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	w.bind("bound", a)
	w.claim("foreign", "1Gi", inClass(w.namedClass(w.name+"-foreign", func(c *class) { c.Provisioner = "other.example.com" })))
	w.claim("data", "1Gi")
	w.pod("db", "bound foreign data")
	w.awaitBoundOn("data", a)
	equal(w, "releases", w.timesSaid("data", "PodIncomplete"), 0)
}

func TestDisplacedPodLeavesOneVolumeAndAnExplanation(t *testing.T) {
	w := newWorld(t)
	w.class()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	awaitCall, release := a.hold("CreateVolume", false)
	w.claim("data", "1Gi")
	w.pod("db", "data", requires(a))
	awaitCall()
	w.deletePod("db")
	w.pod("db", "data", requires(b))
	release()
	w.awaitBoundOn("data", a)
	w.awaitExplained("pod/db", "PodCannotRunAtVolume", a.name, "node selector")
	equal(w, "volumes", []int{len(a.driver.Volumes()), len(b.creates()), len(a.deletes())}, []int{1, 0, 0})
}

func TestNodesWithOneTopologyAreWarnedOf(t *testing.T) {
	w := newWorld(t)
	w.class()
	zonal := configured(func(c *driver.Config) { c.Topology = map[string]string{w.topologyKey(): "zone"} })
	a, b := w.node("a", "10Gi", zonal), w.node("b", "10Gi", zonal, follower)
	w.awaitEvent(b.name, "SharedTopology", a.name, "unique")

	// The affinity admits both, yet only the volume's own node deletes it.
	name := w.bind("data", a)
	w.editPV(name, func(v *pv) { v.Labels[routeLabel] = b.name })
	w.deleteClaim("data")
	w.awaitNoPV(name)
	equal(w, "volumes left, and deletes elsewhere", len(a.driver.Volumes())+len(b.deletes()), 0)
}

// awaitMeasured waits until the coordinator's choice can take in every node.
func (w *world) awaitMeasured(nodes ...*node) {
	for _, n := range nodes {
		w.eventually(n.name+" to report on the class", func() bool {
			return strings.Contains(n.report(), `"space":{"`+w.name+`"`)
		})
	}
}

func TestImmediateClaimsSpread(t *testing.T) {
	t.Parallel()
	for name, blind := range map[string]bool{"by free space": false, "without GetCapacity": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "--coordinator=false")
			w.class(immediate)
			option := configured(func(c *driver.Config) { c.NoGetCapacity = blind })
			nodes := []*node{w.node("a", "10Gi", option), w.node("b", "10Gi", option), w.node("c", "10Gi", option)}
			w.awaitMeasured(nodes...)
			var releases []func()
			for i := range 9 {
				_, release := nodes[i%3].hold("CreateVolume", false)
				releases = append(releases, release)
				w.claim(fmt.Sprint("claim", i), "3Gi")
			}
			for i := range 9 {
				w.awaitHandedOver(fmt.Sprint("claim", i))
			}

			// No node's figures can change before all nine are placed.
			_, proxy := w.startCoordinator()
			for i := range 9 {
				w.eventually("a node to be chosen", func() bool { return w.selected(fmt.Sprint("claim", i)) != "" })
			}
			for _, release := range releases {
				release()
			}
			for _, n := range nodes {
				n.awaitVolumes(3)
			}
			equal(w, "writes", len((&node{proxy: proxy}).writes("persistentvolumeclaims")), 9)
		})
	}
}

func TestImmediateClaimThatFitsNowhereIsExplainedOnce(t *testing.T) {
	w := newWorld(t, "--capacity-poll-interval=500ms", "--rescue-grace=5s")
	w.class(immediate)
	a, b := w.node("a", "5Gi"), w.node("b", "4Gi")
	w.awaitMeasured(a, b)
	w.claim("huge", "50Gi")
	w.awaitEvent("huge", "NoNodeFits", "50Gi", "largest free space is 5Gi", a.name)
	w.claim("small", "1Gi")
	w.awaitBoundOn("small", a)
	w.awaitMetric(a.sidecar, metric+"waiting_claims", 1)
	w.awaitExplained("pvc/huge", "NoNodeFits", "4Gi free of 50Gi needed")

	b.driver.SetPool(driver.DefaultPool, bytesOf("60Gi"))
	w.awaitBoundOn("huge", b)
	equal(w, "warnings", w.timesSaid("huge", "NoNodeFits"), 1)
	equal(w, "creates", len(a.creates())+len(b.creates()), 2)
}

func TestGroupThatFitsNowhereIsExplainedOnEachClaimAndPlacedWhole(t *testing.T) {
	w := newWorld(t, "--capacity-poll-interval=500ms")
	w.class(immediate)
	a, b := w.node("a", "5Gi"), w.node("b", "4Gi")
	w.awaitMeasured(a, b)
	members := []string{"huge", "small", "tiny"}
	for i, size := range []string{"50Gi", "2Gi", "1Gi"} {
		w.claim(members[i], size, note(ours+"group", "vm"))
	}
	for _, name := range members {
		w.awaitEvent(name, "NoNodeFits", "largest free space is 5Gi")
	}
	b.driver.SetPool(driver.DefaultPool, bytesOf("60Gi"))
	for _, name := range members {
		w.awaitBoundOn(name, b)
	}
}

func TestImmediateClaimGoesWherePodsCanRun(t *testing.T) {
	w := newWorld(t)
	w.class(immediate, allowing("ssd"))
	ssd := labelled("ssd", "true")
	plain, dedicated := w.node("plain", "10Gi", ssd), w.node("dedicated", "50Gi", ssd, tainted("gpu"))
	cordoned, disallowed := w.node("cordoned", "90Gi", ssd), w.node("disallowed", "90Gi")
	cordoned.edit(func(n *corev1.Node) { n.Spec.Unschedulable = true })
	picky := w.node("picky", "5Gi", ssd)
	w.awaitMeasured(plain, dedicated, cordoned, disallowed, picky)

	w.claim("alone", "1Gi")
	w.awaitBoundOn("alone", plain)
	w.pod("tolerant", "gpu", func(s *corev1.PodSpec) {
		s.Tolerations = []corev1.Toleration{{Key: "gpu", Operator: corev1.TolerationOpExists}}
	})
	w.pod("selective", "picked", requires(picky))
	w.awaitEvent("selective", "FailedScheduling")
	w.claim("gpu", "1Gi")
	w.claim("picked", "1Gi")
	w.awaitPodOn("tolerant", dedicated)
	w.awaitPodOn("selective", picky)
}

func TestTiedImmediateClaimsShareANode(t *testing.T) {
	w := newWorld(t)
	w.class(immediate)
	w.awaitMeasured(w.node("a", "30Gi"), w.node("b", "30Gi"), w.node("c", "30Gi"))
	together := func(one, other string) bool {
		w.awaitBound(one)
		w.awaitBound(other)
		return w.selected(one) == w.selected(other)
	}

	// Each second claim arrives when the first is bound, and its node is no longer the roomiest.
	for name, ties := range map[string][2]func(*pvc){
		"group": {note(ours+"group", "VM-1"), note(ours+"group", " vm-1 ")},
		"owner": {w.ownedBy("VirtualMachine"), w.ownedBy("VirtualMachine")},
	} {
		w.claim(name+"-disk", "5Gi", ties[0])
		w.awaitBound(name + "-disk")
		w.claim(name+"-scratch", "1Gi", ties[1])
		equal(w, name+" ties", together(name+"-disk", name+"-scratch"), true)
	}

	w.pod("pod-first", "one two")
	w.awaitEvent("pod-first", "FailedScheduling")
	w.claim("one", "2Gi")
	w.claim("two", "2Gi")
	equal(w, "a pod that came first ties", together("one", "two"), true)

	w.claim("early", "9Gi")
	w.awaitBound("early")
	w.pod("pod-between", "early late")
	w.awaitEvent("pod-between", "FailedScheduling")
	w.claim("late", "1Gi")
	equal(w, "a pod that came between ties", together("early", "late"), true)

	w.claim("replica-0", "12Gi", w.ownedBy("StatefulSet"))
	w.claim("replica-1", "12Gi", w.ownedBy("StatefulSet"))
	equal(w, "a StatefulSet ties", together("replica-0", "replica-1"), false)
	w.pod("split", "replica-0 replica-1")
	w.awaitExplained("pod/split", "VolumesSplit", w.selected("replica-0"), w.selected("replica-1"))
}

func TestWithoutACoordinatorNodesBidForImmediateClaims(t *testing.T) {
	w := newWorld(t, "--routing=false", "--node-deployment-base-delay=500ms")
	w.class(immediate)
	small, large := w.node("small", "2Gi"), w.node("large", "20Gi")
	w.claim("data", "5Gi")
	w.awaitBoundOn("data", large)
	w.claim("copy", "5Gi", cloneOf("data"))
	w.awaitBoundOn("copy", large)
	equal(w, "creates on the small node, and coordinator", []any{len(small.creates()), w.coordinator()}, []any{0, ""})
}

func TestImmediateBindingCanBeLeftToAnotherController(t *testing.T) {
	w := newWorld(t, "--node-deployment-immediate-binding=false", "--rescue-grace=2s")
	w.class(immediate)
	a := w.node("a", "10Gi")
	w.claim("data", "1Gi")
	w.bind("chosen", a)
	w.awaitEvent("data", "StillPending", "a node to be chosen")
	equal(w, "the selected node", w.selected("data"), "")
}
