package e2e

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const snapshotNode = "snapshot.storage.kubernetes.io/managed-by"

func (w *world) snapshots() *snapshotclient.SnapshotV1Client {
	config := rest.CopyConfig(w.control.Config)
	config.ContentType, config.AcceptContentTypes = "", "" // Custom resources speak no protobuf.
	return must(snapshotclient.NewForConfig(config))(w)
}

// startSnapshotter runs Kubernetes' csi-snapshotter on the node, unless it runs already.
func (n *node) startSnapshotter() {
	if n.snapshotter == nil {
		n.snapshotter = must(n.w.control.StartSnapshotter(n.w.ctx, n.name, n.socket, n.w.control.Kubeconfig))(n.w)
		n.w.Cleanup(n.snapshotter.Kill)
	}
}

// askForSnapshot creates a VolumeSnapshot, and waits for the snapshot controller to give it a content.
func (w *world) askForSnapshot(name, claim string) {
	w.Helper()
	w.apply(`
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata: {name: WORLD}
driver: DRIVER
deletionPolicy: Delete
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: %s, namespace: WORLD}
spec: {volumeSnapshotClassName: WORLD, source: {persistentVolumeClaimName: %s}}
`, name, claim)
	w.eventually("snapshot "+name+" to have a content", func() bool { return w.contentOf(name) != nil })
}

// snapshot takes a snapshot of a claim on a node.
func (w *world) snapshot(name, claim string, n *node) {
	w.Helper()
	n.startSnapshotter()
	w.askForSnapshot(name, claim)
	if slices.Contains(w.args, "--routing=false") {
		w.labelContent(name, n.name) // Without a coordinator, that is left to the snapshot controller's flag.
	}
	w.awaitSnapshotReady(name)
}

func (w *world) awaitSnapshotReady(name string) {
	w.Helper()
	w.eventually("snapshot "+name+" to be ready", func() bool {
		status := w.getSnapshot(name).Status
		return status != nil && ptr.Deref(status.ReadyToUse, false)
	})
}

func (w *world) getSnapshot(name string) *snapshotv1.VolumeSnapshot {
	object, err := w.snapshots().VolumeSnapshots(w.name).Get(w.ctx, name, metav1.GetOptions{})
	return found(w, object, err)
}

func (w *world) getContent(name string) *snapshotv1.VolumeSnapshotContent {
	object, err := w.snapshots().VolumeSnapshotContents().Get(w.ctx, name, metav1.GetOptions{})
	return found(w, object, err)
}

func (w *world) contentOf(snapshot string) *snapshotv1.VolumeSnapshotContent {
	return w.getContent("snapcontent-" + string(w.getSnapshot(snapshot).UID))
}

// labelContent sets or removes a content's label, and leaves no other word of its node.
func (w *world) labelContent(snapshot string, node any) {
	patch := must(json.Marshal(map[string]any{"metadata": map[string]any{
		"labels": map[string]any{snapshotNode: node}, "annotations": map[string]any{"status." + ours + "source-node": nil},
	}}))(w)
	must(w.snapshots().VolumeSnapshotContents().Patch(w.ctx, w.contentOf(snapshot).Name, types.MergePatchType, patch, metav1.PatchOptions{}))(w)
}

func (w *world) deleteSnapshot(name string) {
	w.check(w.snapshots().VolumeSnapshots(w.name).Delete(w.ctx, name, metav1.DeleteOptions{}))
}

func TestSnapshotIsTakenRestoredAndDeletedOnItsVolumesNode(t *testing.T) {
	w := newWorld(t)
	w.class()
	a, b := w.node("a", "10Gi", stableIDs), w.node("b", "10Gi", stableIDs)
	a.startSnapshotter()
	origin := w.bind("origin", b)
	// Another node's volume has the same ID, so only the claim tells them apart.
	must(a.driver.AddVolume(driver.Volume{Name: origin, Bytes: 1 << 20}))(w)
	b.write(origin, "before")
	w.snapshot("snap", "origin", b)
	w.awaitExplained("volumesnapshot/snap", "SnapshotReady", b.name)
	equal(w, "snapshots by node", []int{len(a.driver.Snapshots()), len(b.driver.Snapshots())}, []int{0, 1})

	b.write(origin, "after")
	w.deleteClaim("origin")
	w.claim("restored", "1Gi", restoreOf("snap"))
	w.pod("db", "restored", prefers(a))
	w.awaitPodOn("db", b)
	equal(w, "the data", b.read(w.awaitBoundOn("restored", b).Name), "before")

	w.deleteSnapshot("snap")
	w.eventually("the snapshot to go", func() bool { return w.getSnapshot("snap") == nil && len(b.driver.Snapshots()) == 0 })
}

func TestSnapshotLabelOfAnotherControllerStands(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	w.class()
	first, _ := w.startCoordinator()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("origin", a)
	w.check(first.Stop(w.ctx))
	w.askForSnapshot("snap", "origin")
	w.awaitExplained("vs/snap", "SnapshotNotRouted", a.name)

	w.labelContent("snap", b.name)
	w.startCoordinator("--rescue-grace=1s")
	w.awaitEvent("snap", "SnapshotUnserved", "sent to node "+b.name)
	equal(w, "the label", w.contentOf("snap").Labels[snapshotNode], b.name)
}

func TestRestoreFindsItsNodeWithoutTheLabel(t *testing.T) {
	w := newWorld(t, "--routing=false")
	w.class()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("origin", a)
	w.snapshot("snap", "origin", a)
	w.labelContent("snap", nil)
	w.claim("restored", "1Gi", on(b), restoreOf("snap"))
	w.awaitBoundOn("restored", a)
}

func TestSnapshotsWorkOnceTheirAPIIsInstalled(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	w.class()
	coordinator, proxy := w.startCoordinator()
	install := proxy.Intercept(
		func(r *http.Request) bool { return strings.Contains(r.URL.Path, "snapshot.storage.k8s.io") },
		func(rw http.ResponseWriter, r *http.Request, _ http.Handler) { http.NotFound(rw, r) })
	w.check(coordinator.Restart())
	a := w.node("a", "10Gi")
	w.bind("origin", a)
	w.eventually("the coordinator to find no snapshot API", func() bool {
		return slices.ContainsFunc(proxy.Requests(), func(r cluster.Request) bool {
			return r.Resource == "volumesnapshotcontents" && r.Status == http.StatusNotFound
		})
	})
	install()
	w.snapshot("snap", "origin", a)
}

func TestSnapshotThatCannotBeServedSaysWhy(t *testing.T) {
	w := newWorld(t, "--rescue-grace=2s")
	w.class()
	bare, gone, long := w.node("bare", "10Gi"), w.node("gone", "10Gi", follower), w.node(strings.Repeat("long", 20), "10Gi", follower)
	causes := map[string]string{"bare": "nothing there has taken it up", "gone": "no longer exists", "long": "too long"}
	for claim, n := range map[string]*node{"bare": bare, "gone": gone, "long": long} {
		w.bind(claim, n)
	}
	gone.powerOff()
	gone.remove()
	for claim := range causes {
		w.askForSnapshot("of-"+claim, claim)
	}
	for claim, cause := range causes {
		w.awaitEvent("of-"+claim, "SnapshotUnserved", cause)
		w.awaitExplained("volumesnapshot/of-"+claim, "SnapshotUnserved", cause)
	}
	bare.startSnapshotter()
	w.awaitSnapshotReady("of-bare")
}

func TestSnapshotsOfALostNodeHoldNothingUp(t *testing.T) {
	w := newWorld(t, shortLoss)
	w.class(expendable)
	survivor := w.node("survivor", "10Gi")
	a := w.node("a", "10Gi", follower)
	w.bind("origin", a)
	w.bind("precious", a, inClass(w.namedClass(w.name+"-keep")))
	w.snapshot("taken", "origin", a)
	w.snapshot("kept", "precious", a)
	taken, kept := w.contentOf("taken").Name, w.contentOf("kept").Name
	w.eventually("the class to be noted", func() bool { return w.getContent(taken).Annotations["status."+ours+"source-class"] == w.name })

	a.powerOff()
	w.askForSnapshot("never", "origin")
	a.remove()
	w.eventually("the claim to go, although its snapshot is never taken", func() bool { return w.getClaim("origin") == nil })

	// The content that must stay goes through the coordinator's queue first.
	w.deleteSnapshot("kept")
	w.eventually("the other class's content to be deleted", func() bool {
		content := w.getContent(kept)
		return content == nil || content.DeletionTimestamp != nil
	})
	w.deleteSnapshot("taken")
	w.eventually("the content to go", func() bool { return w.getContent(taken) == nil })
	w.awaitDrained(survivor.sidecar, "snapshots", 0)
	equal(w, "the other class's content stays", w.getContent(kept) != nil, true)
}

func TestAdoptionBringsSnapshotsAlong(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	w.class()
	w.startCoordinator()
	old := w.node("old", "10Gi")
	origin := w.bind("origin", old)
	old.write(origin, "before")
	w.snapshot("snap", "origin", old)
	old.awaitRemembered(origin)

	renamed := old.renamedTo("new", true)
	w.contains(w.adopt(renamed, "--yes"), "relabel", w.contentOf("snap").Name)
	equal(w, "the data", renamed.read(w.bind("restored", renamed, restoreOf("snap"))), "before")
}
