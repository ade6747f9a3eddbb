package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// crashMidCreate kills the sidecar once the driver has made the claim's volume.
func (n *node) crashMidCreate(claim string) (volume string) {
	n.w.Helper()
	awaitCall, release := n.hold("CreateVolume", true)
	volume = n.w.claim(claim, "1Gi", on(n))
	awaitCall()
	n.sidecar.Kill()
	release()
	return volume
}

func TestCrashBeforeThePVLeaksNothing(t *testing.T) {
	w := newWorld(t)
	const password = "correct horse"
	w.secret("key", password)
	w.class(retained, parameters(map[string]string{"csi.storage.k8s.io/secret-name": "key", "csi.storage.k8s.io/secret-namespace": w.name}))
	a := w.node("a", "10Gi", noListing, needsPassword(password))

	a.crashMidCreate("wanted")
	a.restartSidecar()
	w.awaitBoundOn("wanted", a)

	a.crashMidCreate("unwanted")
	equal(w, "volumes", len(a.driver.Volumes()), 2)
	equal(w, "the record has the password", strings.Contains(string(must(os.ReadFile(a.records()[0]))(w)), password), false)
	w.deleteClaim("unwanted") // No finalizer of ours is in the way.
	w.check(w.api.StorageV1().StorageClasses().Delete(w.ctx, w.name, metav1.DeleteOptions{}))
	a.driver.Inject("DeleteVolume", driver.Fault{Code: codes.Internal, Times: 1})
	a.restartSidecar()
	a.awaitVolumes(1)
	a.awaitSettled()
	w.awaitEvent("unwanted", "ProvisioningCleanupFailed", "keep trying")
	w.awaitBoundOn("wanted", a)
}

func TestLostReplyLeaksNothingWithoutARestart(t *testing.T) {
	w := newWorld(t, "--retry-interval-start=1h", "--retry-interval-max=1h")
	w.class()
	a := w.node("a", "10Gi", noListing)
	a.driver.Inject("CreateVolume", driver.Fault{Code: codes.DeadlineExceeded, AfterEffect: true, Times: 1})
	w.bind("wanted", a)

	recovered := a.driver.Inject("CreateVolume", driver.Fault{Code: codes.DeadlineExceeded, AfterEffect: true})
	w.claim("unwanted", "1Gi", on(a))
	a.awaitVolumes(2)
	w.awaitMetric(a.sidecar, metric+"journal_open_records", 1)
	w.deleteClaim("unwanted")
	// A final error does not show that the earlier call had no effect.
	a.driver.Inject("CreateVolume", driver.Fault{Code: codes.Internal, Times: 2})
	recovered()
	a.awaitVolumes(1)
	w.awaitMetric(a.sidecar, metric+"journal_open_records", 0)
}

func TestLoserDeletesItsOwnCopy(t *testing.T) {
	t.Parallel()
	for name, options := range map[string][]nodeOption{"random IDs": nil, "stable IDs": {stableIDs}, "no topology": {stableIDs, noTopology}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.class()
			b, a := w.node("b", "10Gi", options...), w.node("a", "10Gi", append(slices.Clone(options), follower)...)
			volume := a.crashMidCreate("data")
			a.remove()
			w.awaitReleased("data")
			w.editClaim("data", on(b))
			w.awaitBoundOn("data", b)
			b.write(volume, "precious")

			a.rejoin()
			a.restartSidecar()
			a.awaitVolumes(0)
			a.awaitSettled()
			equal(w, "the winner's data", b.read(volume), "precious")
			equal(w, "the loser's PV writes", len(a.writes("persistentvolumes")), 0)
		})
	}
}

func TestLoserOfThePVRaceDeletesItsOwnCopy(t *testing.T) {
	w := newWorld(t)
	w.class(retained)
	b, a := w.node("b", "10Gi", stableIDs), w.node("a", "10Gi", stableIDs, follower)
	arrive := make(chan struct{})
	a.proxy.Intercept(cluster.Writes("persistentvolumes"), cluster.Hang(arrive))
	w.claim("data", "1Gi", on(a))
	w.eventually("the first node's write", func() bool { return len(a.writes("persistentvolumes")) > 0 })
	w.editClaim("data", on(b))
	w.awaitBoundOn("data", b)

	close(arrive)
	a.awaitVolumes(0)
	a.awaitSettled()
	w.awaitBoundOn("data", b)
}

func TestPVWriteThatLandsLateFindsItsVolume(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	late, deliver := cluster.FailNowDeliverLate()
	restore := a.proxy.Intercept(cluster.Writes("persistentvolumes", http.MethodPost), late)
	w.claim("data", "1Gi", on(a))
	w.awaitEvent("data", "ProvisioningFailed", "create PV")

	// The claim moves on, and the sidecar restarts, while the write is still on its way.
	w.editClaim("data", func(c *pvc) { delete(c.Annotations, selectedNode) })
	a.restartSidecar()
	attempts := len(a.writes("persistentvolumes"))
	w.eventually("another attempt", func() bool { return len(a.writes("persistentvolumes")) > attempts })
	equal(w, "the late write", deliver()[0], http.StatusCreated)
	restore()
	w.awaitBoundOn("data", a)
	a.awaitSettled()
	equal(w, "deletes", len(a.deletes()), 0)
}

func TestRetainedVolumeWhosePVCameAndWentIsKept(t *testing.T) {
	w := newWorld(t)
	w.class(retained)
	a := w.node("a", "10Gi")
	late, deliver := cluster.FailNowDeliverLate()
	restore := a.proxy.Intercept(cluster.Writes("persistentvolumes", http.MethodPost), late)
	name := w.claim("data", "1Gi", on(a))
	w.awaitEvent("data", "ProvisioningFailed", "create PV")
	a.sidecar.Kill()
	restore()
	deliver()

	w.awaitBoundOn("data", a)
	a.write(name, "precious")
	w.deleteClaim("data")
	w.deletePV(name)
	equal(w, "open records", len(a.records()), 1)
	a.restartSidecar()
	w.awaitEvent(a.name, "VolumeKept", name)
	a.awaitSettled()
	equal(w, "data", a.read(name), "precious")
}

func TestStaleClaimDoesNotBringAVolumeBack(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.startCoordinator()
	a := w.node("a", "10Gi", follower)
	awaitCall, release := a.hold("CreateVolume", false)
	name := w.claim("data", "1Gi", on(a))
	awaitCall()
	defer a.proxy.HoldWatches("persistentvolumeclaims")()
	release()
	w.awaitBoundOn("data", a)
	w.deleteClaim("data")
	w.awaitNoPV(name)

	// A change to the node has the sidecar try its waiting claims again, and it still sees this one.
	reads := a.requestsAbout("/data")
	w.eventually("the stale claim to be tried", func() bool {
		w.namedClass("", func(c *class) { c.GenerateName = w.name + "-" })
		return w.poll(aWhile, func() bool { return a.requestsAbout("/data") > reads })
	})
	w.awaitDrained(a.sidecar, "claims", 0)
	equal(w, "creates and volumes", []int{len(a.creates()), len(a.driver.Volumes())}, []int{1, 0})
}

func TestUnusableRecordsAreReportedAndTheRestWork(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	a.crashMidCreate("data")
	w.deleteClaim("data")
	whole := must(os.ReadFile(a.records()[0]))(w)
	torn, newer := filepath.Join(a.journalDir(), "pvc-torn.json"), filepath.Join(a.journalDir(), "pvc-newer.json")
	const future = `{"version":99,"record":"beyond us"}`
	w.check(os.WriteFile(torn, whole[:len(whole)/2], 0o600))
	w.check(os.WriteFile(newer, []byte(future), 0o600))

	a.restartSidecar()
	a.awaitVolumes(0)
	w.awaitEvent(a.name, "JournalRecordUnreadable", "pvc-torn", "set aside")
	w.awaitEvent(a.name, "JournalRecordUnreadable", "pvc-newer", "newer release")
	w.awaitMetric(a.sidecar, metric+"journal_unusable_records", 2)
	equal(w, "the newer record", string(must(os.ReadFile(newer))(w)), future)
	must(os.Stat(torn + ".damaged"))(w)
}

func TestFullDiskStopsCreatesButNotDeletes(t *testing.T) {
	w := newWorld(t, "--retry-interval-max=1s")
	w.class()
	a := w.node("a", "10Gi")
	old := w.bind("old", a)
	a.limitFileSize(0)
	w.claim("new", "1Gi", on(a))
	w.awaitEvent("new", "ProvisioningFailed", "cannot write to the journal")
	w.deleteClaim("old")
	w.awaitNoPV(old)
	equal(w, "creates", len(a.creates()), 1)

	a.limitFileSize(unix.RLIM_INFINITY)
	w.awaitBoundOn("new", a)
}

func TestUnwritableStateDirectoryMeansMemory(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi", flags("--state-dir="+filepath.Join(w.control.Kubeconfig, "under-a-file")))
	w.bind("data", a)
	w.awaitEvent(a.name, "JournalUnwritable", "under-a-file")
	w.awaitMetric(a.sidecar, metric+"journal_durable", 0)
}

func TestSecondSidecarWaitsForTheFirst(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	first := a.sidecar
	a.proxy = w.proxy()
	a.startSidecar(binary)
	w.eventually("the second to say that it waits", func() bool { return strings.Contains(a.sidecar.Log(), "Another sidecar") })
	w.bind("one", a)
	equal(w, "its requests", len(a.proxy.Requests()), 0)

	first.Kill()
	w.bind("two", a)
}

func TestOrphansAreReportedAndKept(t *testing.T) {
	bothModes(t, func(w *world) {
		w.class()
		a := w.bareNode("a", "10Gi", flags("--audit-interval=1s", "--timeout=1m"))
		w.legacy("old", a)
		orphan := must(a.driver.AddVolume(driver.Volume{Name: "orphan", Bytes: 1 << 20}))(w)
		a.start()
		w.bind("bound", a)
		awaitCall, release := a.hold("CreateVolume", true)
		defer release()
		w.claim("underway", "1Gi", on(a))
		awaitCall()

		w.awaitEvent(a.name, "VolumeOrphaned", orphan.ID)
		w.deleteClaim("old")
		lists := len(driver.Calls[*csi.ListVolumesRequest](a.driver))
		w.eventually("a few more audits", func() bool { return len(driver.Calls[*csi.ListVolumesRequest](a.driver)) > lists+3 })
		w.awaitMetric(a.sidecar, metric+"orphaned_volumes", 1)
		equal(w, "orphans reported", w.timesSaid(a.name, "VolumeOrphaned"), 1)
		a.file("orphan")
	})
}

func TestReusedNodeNameWithEmptyDisks(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	names := map[string]string{"data": w.bind("data", a), "old": w.legacy("old", a)}
	a.powerOff()
	a.remove()
	w.check(os.RemoveAll(a.config.Dir))
	w.check(os.RemoveAll(a.journalDir()))
	a.driver = must(driver.New(a.config))(w)
	a.rejoin()
	a.serve()
	a.restartSidecar()

	for _, name := range names {
		w.awaitEvent(name, "VolumeMissing", a.name)
	}
	w.awaitMetric(a.sidecar, metric+"missing_volumes", 2)
	for i, claim := range []string{"data", "old"} {
		w.deleteClaim(claim)
		w.awaitNoPV(names[claim])
		w.awaitMetric(a.sidecar, metric+"missing_volumes", float64(1-i))
	}
	equal(w, "creates", len(a.creates()), 0)
}
