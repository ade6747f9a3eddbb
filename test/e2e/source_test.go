package e2e

import (
	"fmt"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const (
	cloneFinalizer    = "provisioner.storage.kubernetes.io/cloning-protection"
	snapshotFinalizer = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"
)

func TestCopiesMoveToTheirSource(t *testing.T) {
	w := newWorld(t)
	w.class()
	now := inClass(w.namedClass(w.name+"-now", immediate))
	a, b := w.node("a", "20Gi"), w.node("b", "100Gi")
	a.write(w.bind("origin", a), "payload")
	w.snapshot("snap", "origin", a)

	sources := map[string]func(*pvc){"clone": cloneOf("origin"), "restore": restoreOf("snap")}
	for name, source := range sources {
		w.claim(name, "1Gi", source)
		w.claim(name+"-mate", "1Gi")
		w.pod(name, name+"-mate "+name, prefers(b))
		w.claim(name+"-now", "1Gi", source, now)
	}
	for name := range sources {
		w.awaitPodOn(name, a)
		w.awaitEvent(name, "MovedToSource", a.name, b.name)
		equal(w, "data", a.read(w.awaitBoundOn(name, a).Name)+a.read(w.awaitBoundOn(name+"-now", a).Name), "payloadpayload")
	}
	equal(w, "creates on the preferred node", len(b.creates()), 0)
	w.eventually("the snapshot's finalizer to go", func() bool { return !slices.Contains(w.getSnapshot("snap").Finalizers, snapshotFinalizer) })
}

func TestWithoutACoordinatorACloneStillFindsItsSource(t *testing.T) {
	w := newWorld(t, "--routing=false")
	w.class()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("origin", a)
	w.claim("copy", "1Gi", cloneOf("origin"))
	w.pod("db", "copy", prefers(b))
	w.awaitPodOn("db", a)
	w.deleteClaim("origin")
}

func TestCloneWaitsWhileItsPodCannotRunAtTheSource(t *testing.T) {
	w := newWorld(t)
	w.class()
	a, b := w.node("a", "10Gi", tainted("maintenance")), w.node("b", "10Gi")
	w.bind("origin", a)
	w.claim("copy", "1Gi", cloneOf("origin"))
	w.pod("db", "copy")
	w.awaitEvent("copy", "SourceUnreachable", a.name, "maintenance")
	w.awaitExplained("pod/db", "SourceUnreachable", "source is on node "+a.name)
	equal(w, "creates", len(a.creates())+len(b.creates()), 1)

	w.pod("hog", "", cpus("10"), bypassing(a))
	a.edit(func(n *corev1.Node) { n.Spec.Taints = nil })
	w.awaitPodOn("db", a)

	w.claim("second", "1Gi", cloneOf("origin"))
	w.pod("hungry", "second", cpus("10"))
	w.awaitEvent("second", "SourceUnreachable", "cpu")
	equal(w, "creates", len(a.creates())+len(b.creates()), 2)
	w.deletePod("hog")
	w.awaitPodOn("hungry", a)
}

func TestClassCanLetTheDriverCopyBetweenNodes(t *testing.T) {
	w := newWorld(t)
	w.class(classNote("source-placement", " Any "))
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	handle := w.getPV(w.bind("origin", a)).Spec.CSI.VolumeHandle
	must(b.driver.AddVolume(driver.Volume{Name: "reachable", ID: handle, Bytes: 1 << 30}))(w)
	w.bind("copy", b, cloneOf("origin"))
}

func TestPopulatorsClaimIsPlacedWithoutATightLoop(t *testing.T) {
	w := newWorld(t, "--timeout=1m")
	w.class()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("origin", a)
	w.snapshot("snap", "origin", a)
	w.claim("target", "1Gi", on(b), populated)
	w.awaitEvent("target", "Provisioning", "populator")

	// The populator keeps copying its target's node to the claim that it makes.
	_, release := a.hold("CreateVolume", false)
	w.claim("prime", "1Gi", on(b), restoreOf("snap"))
	w.awaitEvent("prime", "MovedToSource")
	resets := 0
	w.throughout(2*aWhile, "the tug of war is slow", func() bool {
		if w.selected("prime") != b.name {
			w.editClaim("prime", on(b))
			resets++
		}
		return resets < 5
	})
	release()
	w.awaitBoundOn("prime", a)
	equal(w, "creates on the target's node, and its binding", []any{len(b.creates()), w.isBound("target")}, []any{0, false})
}

func TestSourcesAreKeptUntilTheCopyIsMade(t *testing.T) {
	bothModes(t, func(w *world) {
		w.class()
		a := w.node("a", "10Gi", flags("--timeout=1m"))
		origin := w.bind("origin", a)
		w.snapshot("snap", "origin", a)
		_, release := a.hold("CreateVolume", true)
		w.claim("clone", "1Gi", on(a), cloneOf("origin"))
		w.claim("restore", "1Gi", on(a), restoreOf("snap"))
		a.awaitVolumes(3)

		w.deleteSnapshot("snap")
		w.check(w.api.CoreV1().PersistentVolumeClaims(w.name).Delete(w.ctx, "origin", metav1.DeleteOptions{}))
		a.restartSidecar()
		w.throughout(aWhile, "the sources are held", func() bool {
			claim, snapshot := w.getClaim("origin"), w.getSnapshot("snap")
			return claim != nil && snapshot != nil && slices.Contains(claim.Finalizers, cloneFinalizer) && slices.Contains(snapshot.Finalizers, snapshotFinalizer)
		})
		release()
		w.awaitBoundOn("clone", a)
		w.awaitBoundOn("restore", a)
		w.awaitNoPV(origin)
		w.eventually("the snapshot to go", func() bool { return w.getSnapshot("snap") == nil })
	})
}

func TestTimedOutRestoreIsUndoneWhenItsSnapshotIsGone(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.startCoordinator()
	a := w.node("a", "10Gi", follower, noListing)
	w.bind("origin", a)
	w.snapshot("snap", "origin", a)
	recovered := a.driver.Inject("CreateVolume", driver.Fault{Code: codes.DeadlineExceeded, AfterEffect: true})
	w.claim("restore", "1Gi", on(a), restoreOf("snap"))
	w.awaitEvent("restore", "ProvisioningFailed", "DeadlineExceeded")
	a.sidecar.Kill()
	recovered()

	w.deleteClaim("restore")
	w.deleteSnapshot("snap")
	a.restartSidecar()
	a.awaitVolumes(1)
	creates := a.creates()
	equal(w, "the replay", creates[len(creates)-1], creates[1])
	w.eventually("the snapshot to go", func() bool { return w.getSnapshot("snap") == nil })
}

func TestFinalizersLeftByAnotherProvisionerAreSwept(t *testing.T) {
	w := newWorld(t, "--snapshot-orphan-sweep-interval=2s")
	w.class()
	a := w.node("a", "10Gi")
	w.bind("origin", a, func(c *pvc) { c.Finalizers = []string{cloneFinalizer} })
	w.snapshot("snap", "origin", a)
	protect := fmt.Appendf(nil, `[{"op": "add", "path": "/metadata/finalizers/-", "value": %q}]`, snapshotFinalizer)
	must(w.snapshots().VolumeSnapshots(w.name).Patch(w.ctx, "snap", types.JSONPatchType, protect, metav1.PatchOptions{}))(w)
	w.deleteSnapshot("snap")
	w.eventually("the snapshot to go", func() bool { return w.getSnapshot("snap") == nil })
	w.deleteClaim("origin")
}

func TestUnsuitableSourcesAreRefused(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	w.bind("origin", a)
	w.snapshot("snap", "origin", a)
	block := func(c *pvc) { c.Spec.VolumeMode = new(corev1.PersistentVolumeBlock) }
	for i, source := range []func(*pvc){cloneOf("origin"), restoreOf("snap")} {
		w.claim(fmt.Sprint("small", i), "1Mi", on(a), source)
		w.claim(fmt.Sprint("block", i), "1Gi", on(a), source, block)
		w.awaitEvent(fmt.Sprint("small", i), "ProvisioningFailed", "more than the 1Mi")
		w.awaitEvent(fmt.Sprint("block", i), "ProvisioningFailed", "volume mode")
	}
	equal(w, "creates", len(a.creates()), 1)
}
