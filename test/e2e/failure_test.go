package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func (w *world) classLabel() string { return "class.csi-node-provisioner.io/" + w.name }

func named(volume string) func(any) bool {
	return func(r any) bool { return r.(*csi.CreateVolumeRequest).GetName() == volume }
}

func inPool(pool string) func(any) bool {
	return func(r any) bool { return r.(*csi.CreateVolumeRequest).GetParameters()[driver.PoolParameter] == pool }
}

func (w *world) replaceClass(options ...func(*class)) {
	w.check(w.api.StorageV1().StorageClasses().Delete(w.ctx, w.name, metav1.DeleteOptions{}))
	w.class(options...)
}

// The full node's figures are out of date, so the scheduler selects it.
func TestEveryKindOfDriverGivesUpWhatItHasNoRoomFor(t *testing.T) {
	t.Parallel()
	for _, profile := range driver.Profiles() {
		t.Run(profile, func(t *testing.T) {
			w := newWorld(t, "--capacity-poll-interval=1h", "--rescue-grace=1h")
			w.class()
			w.trackCapacity()
			roomy, full := w.node("roomy", "30Gi", like(profile)), w.node("full", "30Gi", like(profile), follower)
			full.awaitCapacity("30Gi")
			left := map[bool]string{true: "56Ki", false: "10Gi"}[profile == "kubevirt"] // Its volumes are thin.
			full.driver.SetPool(driver.DefaultPool, bytesOf(left))

			volumes := []string{w.claim("data", "8Gi"), w.claim("logs", "8Gi")}
			w.pod("db", "data logs", prefers(full))
			w.awaitEvent("data", "ProvisioningFailed", full.name, "no room", "released")
			w.awaitBoundOn("data", roomy)
			w.awaitBoundOn("logs", roomy)
			w.awaitScheduled("db")
			full.awaitVolumes(0)

			w.deletePod("db")
			for i, claim := range []string{"data", "logs"} {
				w.deleteClaim(claim)
				w.awaitNoPV(volumes[i])
			}
			roomy.awaitVolumes(0)
		})
	}
}

func TestAlmostFullDiskAttractsNoClaims(t *testing.T) {
	w := newWorld(t, "--capacity-poll-interval=300ms")
	w.class(allowing(w.classLabel()))
	plain, careful := w.node("plain", "10Gi", like("kubevirt")), w.node("careful", "10Gi", like("kubevirt"), flags("--min-free=20%"))
	thick := w.node("thick", "10Gi", flags("--min-free", " 3Gi "))
	careful.awaitCapacity("8Gi")
	w.bind("data", thick)
	thick.awaitCapacity("6Gi")
	plain.awaitLabel(w.classLabel(), true)
	careful.awaitLabel(w.classLabel(), true)

	plain.driver.SetPool(driver.DefaultPool, bytesOf("56Ki"))
	careful.driver.SetPool(driver.DefaultPool, bytesOf("2Gi"))
	plain.awaitLabel(w.classLabel(), false)
	careful.awaitLabel(w.classLabel(), false)
	equal(w, "largest volume", plain.awaitCapacity("56Ki").MaximumVolumeSize.String(), "56Ki")
}

func TestLabelGoesIfTheSchedulerIgnoresCapacity(t *testing.T) {
	w := newWorld(t)
	w.class(allowing(w.classLabel()))
	roomy, full := w.node("roomy", "30Gi"), w.node("full", "1Gi")
	full.awaitLabel(w.classLabel(), true)
	w.claim("data", "5Gi")
	w.pod("db", "data", prefers(full))
	w.awaitPodOn("db", roomy)
}

func TestNodeThatFailsEveryCreateStandsBackAndReturns(t *testing.T) {
	w := newWorld(t, brisk...)
	w.class(immediate)
	healthy := []*node{w.node("a", "50Gi"), w.node("b", "50Gi"), w.node("c", "50Gi")}
	sick := w.node("sick", "500Gi")
	w.awaitMeasured(append(healthy, sick)...)
	mended := sick.driver.Inject("CreateVolume", driver.Fault{Code: codes.Internal})
	for i := range 20 {
		w.claim(fmt.Sprint("claim", i), "1Gi")
	}
	sick.awaitLabel(w.readyLabel(), false)
	w.awaitOutput([]string{"status", "--driver", w.driver}, "backing off", "injected fault")
	for i := range 20 {
		w.awaitBound(fmt.Sprint("claim", i))
	}
	w.awaitEvent(sick.name, "NodeFailing", "injected fault", "takes no new claims for 15s")

	mended()
	sick.awaitLabel(w.readyLabel(), true)
	w.eventually("the node to report in", func() bool { return strings.Contains(sick.report(), `"state":"ready"`) })
	w.claim("later", "100Gi")
	w.awaitBoundOn("later", sick)
}

func TestPodGetsPastTwoSickNodes(t *testing.T) {
	w := newWorld(t, brisk...)
	w.class(allowing(w.classLabel()))
	healthy := w.node("healthy", "10Gi")
	for _, name := range []string{"one", "two"} {
		n := w.node(name, "10Gi")
		n.edit(func(object *corev1.Node) { object.Labels["nick"] = "sick" })
		n.driver.Inject("CreateVolume", driver.Fault{Code: codes.Unknown})
		n.awaitLabel(w.classLabel(), true)
	}
	w.claim("data", "1Gi")
	w.pod("db", "data", prefers(&node{labels: map[string]string{"nick": "sick"}}))
	w.awaitPodOn("db", healthy)
	w.awaitEvent("data", "NodeFailing", "released")
}

func TestDriverThatCrashesInEachCreateLosesTheClaim(t *testing.T) {
	w := newWorld(t, brisk...)
	w.class(allowing(w.readyLabel()))
	healthy, crashing := w.node("healthy", "10Gi"), w.node("crashing", "10Gi", follower)
	crashing.awaitLabel(w.readyLabel(), true)
	crashes := make(chan struct{}, 1)
	mended := crashing.driver.Inject("CreateVolume", driver.Fault{AfterEffect: true, UntilDeadline: true, Reached: func(any) {
		select {
		case crashes <- struct{}{}:
		default:
		}
	}})
	restart := func() {
		if len(crashes) > 0 {
			crashing.driver.Stop()
			<-crashes
			crashing.serve()
		}
	}
	w.claim("data", "1Gi")
	w.pod("db", "data", prefers(crashing))
	w.eventually("the pod to be placed", func() bool { restart(); return w.nodeOfPod("db") != "" })
	w.awaitBoundOn("data", healthy)
	mended()
	w.eventually("the unfinished volume to go", func() bool { restart(); return len(crashing.driver.Volumes()) == 0 })
}

// limitFileSize fails the sidecar's writes as a full disk would, and needs no root.
func (n *node) limitFileSize(size uint64) {
	n.w.check(unix.Prlimit(n.sidecar.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: unix.RLIM_INFINITY}, nil))
}

func TestNodeWithAFullJournalStandsBackUntilItCanWrite(t *testing.T) {
	w := newWorld(t, brisk...)
	w.class(allowing(w.readyLabel()))
	healthy, full := w.node("healthy", "10Gi"), w.node("full", "10Gi", follower)
	full.awaitLabel(w.readyLabel(), true)
	full.limitFileSize(0)
	w.claim("data", "1Gi")
	w.pod("db", "data", prefers(full))
	w.awaitPodOn("db", healthy)
	w.awaitEvent(full.name, "NodeFailing", "journal", "until it can write")
	equal(w, "distinct failures", len(w.events("data", "ProvisioningFailed")), 1)
	w.throughout(aWhile, "the node stands back", func() bool { return !full.has(w.readyLabel()) })
	full.limitFileSize(unix.RLIM_INFINITY)
	full.awaitLabel(w.readyLabel(), true)
}

func TestClaimsOwnFaultWithdrawsNoNode(t *testing.T) {
	// The grace is also how long a probe may take, and a busy machine can stall one for a second.
	w := newWorld(t, "--rescue-grace=4s", "--retry-interval-max=1s")
	w.class(allowing(w.classLabel()))
	wrongPool := w.namedClass(w.name+"-wrong", immediate, parameters(map[string]string{driver.PoolParameter: "wrong"}))
	a := w.node("a", "10Gi", configured(func(c *driver.Config) { c.Pools["wrong"] = bytesOf("10Gi") }))
	w.bind("origin", a)
	a.awaitLabel(w.classLabel(), true)
	a.driver.Inject("CreateVolume", driver.Fault{Code: codes.Unknown, Match: inPool("wrong")})
	w.claim("misdirected", "1Gi", inClass(wrongPool))
	for name, code := range map[string]codes.Code{"invalid": codes.InvalidArgument, "tiny": codes.OutOfRange, "denied": codes.PermissionDenied} {
		a.driver.Inject("CreateVolume", driver.Fault{Code: code, Match: named(w.claim(name, "1Gi"))})
		w.editClaim(name, on(a))
	}
	a.driver.Inject("CreateVolume", driver.Fault{Code: codes.Internal, Match: named(w.claim("clone", "1Gi", cloneOf("origin")))})
	w.editClaim("clone", on(a))
	w.claim("huge", "10E", on(a))

	w.awaitEvent("huge", "ProvisioningFailed", "10E is too large")
	w.awaitEvent(a.name, "NodeFailing", "claims of class "+wrongPool)
	// This outlasts the grace, and the retry after it.
	w.throughout(2*aWhile, "the node stays on offer", func() bool { return a.has(w.readyLabel()) && a.has(w.classLabel()) })
	for _, name := range []string{"invalid", "tiny", "denied", "clone", "huge"} {
		equal(w, "node of claim "+name, w.selected(name), a.name)
	}
}

func TestClaimThatFailsEverywhereDoesNotTakeEveryNodeDown(t *testing.T) {
	w := newWorld(t, "--rescue-grace=1s")
	w.class(immediate)
	nodes := []*node{w.node("a", "30Gi"), w.node("b", "20Gi"), w.node("c", "10Gi")}
	w.awaitMeasured(nodes...)
	for _, n := range nodes {
		n.driver.Inject("CreateVolume", driver.Fault{Code: codes.Internal, Match: func(r any) bool {
			return r.(*csi.CreateVolumeRequest).GetCapacityRange().GetRequiredBytes() == 13
		}})
	}
	w.claim("poison", "13")
	w.awaitEvent("poison", "NodeFailing", nodes[2].name)
	w.claim("innocent", "1Gi")
	w.awaitBound("innocent")
	equal(w, "other nodes that backed off", w.timesSaid(nodes[1].name, "NodeFailing")+w.timesSaid(nodes[2].name, "NodeFailing"), 0)
}

func TestSlowProbesAreToleratedAndRare(t *testing.T) {
	w := newWorld(t, "--timeout=120s")
	w.class()
	a := w.bareNode("a", "10Gi")
	a.driver.Inject("Probe", driver.Fault{Delay: 4 * time.Second})
	a.start()
	w.bind("data", a)
	a.awaitLabel(w.readyLabel(), true)
	probes := func() int { return len(driver.Calls[*csi.ProbeRequest](a.driver)) }
	before := probes()
	w.throughout(aWhile, "the node is ready", func() bool { return a.has(w.readyLabel()) && probes() <= before+1 })
	a.driver.Stop()
	a.awaitLabel(w.readyLabel(), false)
}

func TestReplacedClassEndsCreatesThatTimeOut(t *testing.T) {
	t.Parallel()
	for name, made := range map[string]bool{"nothing was made": false, "the volume was made": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "--timeout=1s", "--retry-interval-max=1s")
			w.class(parameters(map[string]string{driver.PoolParameter: "wrong"}))
			a := w.node("a", "10Gi", configured(func(c *driver.Config) { c.Pools["wrong"] = bytesOf("10Gi") }))
			answers := a.driver.Inject("CreateVolume", driver.Fault{UntilDeadline: true, AfterEffect: made, Match: inPool("wrong")})
			w.claim("data", "1Gi", on(a))
			w.awaitEvent("data", "ProvisioningFailed", "DeadlineExceeded")
			w.replaceClass()
			if made {
				w.awaitEvent("data", "ProvisioningCleanupFailed", "deleted and created again")
				answers()
			}
			w.awaitBoundOn("data", a)
			a.awaitSettled()
			equal(w, "volumes, and the pool", []any{len(a.driver.Volumes()), a.driver.Volumes()[0].Pool}, []any{1, driver.DefaultPool})
		})
	}
}

func TestGangsThatFillAPoolBetweenThemTakeTurns(t *testing.T) {
	w := newWorld(t, "--timeout=1m")
	w.class()
	w.trackCapacity()
	a := w.node("a", "4Gi")
	a.awaitCapacity("4Gi")
	// Four gangs each get one volume and, side by side, the refusal of their second.
	first, second := make(chan struct{}), make(chan struct{})
	a.driver.Inject("CreateVolume", driver.Fault{Times: 4, Hold: first})
	a.driver.Inject("CreateVolume", driver.Fault{Times: 4, Hold: second, Code: codes.ResourceExhausted})
	pods := []string{"p0", "p1", "p2", "p3"}
	for _, pod := range pods {
		w.claim(pod+"-data", "1Gi")
		w.claim(pod+"-logs", "1Gi")
		w.pod(pod, pod+"-data "+pod+"-logs")
	}
	for i, gate := range []chan struct{}{first, second} {
		w.eventually("each gang's next create", func() bool { return len(a.creates()) == 4*(i+1) })
		close(gate)
	}
	// Had all been released, the node would offer nothing for a minute.
	awaitEqual(w, "pods that were placed without a release", func() int {
		return len(slices.DeleteFunc(slices.Clone(pods), func(pod string) bool {
			return w.nodeOfPod(pod) == "" || w.timesSaid(pod+"-data", "ProvisioningFailed") > 0
		}))
	}, 2)
}
