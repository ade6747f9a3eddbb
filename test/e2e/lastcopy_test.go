package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// awaitLastCopy waits for a move's own PV to be kept, and returns it with the event that says why.
func (w *moveWorld) awaitLastCopy() (kept pv, why string) {
	w.Helper()
	w.eventually("a PV to be kept as the last copy", func() bool {
		return slices.ContainsFunc(w.ownPVs(), func(v pv) bool {
			kept = v
			return v.Annotations["status."+ours+"last-copy"] != ""
		})
	})
	equal(w.world, "its phase and policy", []any{kept.Status.Phase, kept.Spec.PersistentVolumeReclaimPolicy}, []any{corev1.VolumeReleased, corev1.PersistentVolumeReclaimRetain})
	return kept, w.awaitEvent(kept.Name, "LastCopyKept")
}

func TestRetainSetDuringTheLastPassHolds(t *testing.T) {
	t.Parallel()
	for name, deleted := range map[string]bool{"when the claim is then deleted": true, "when the move goes on": false} {
		t.Run(name, func(t *testing.T) {
			w := newMoveWorld(t)
			w.class(movable)
			a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
			volume := w.filled("data", a, "ledger")
			awaitStop, goOn := w.stopBefore("Switching")
			w.ask("data", b.name)
			awaitStop()
			equal(w.world, "the policy behind the fence", w.getPV(volume).Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
			w.editPV(volume, retain)
			copies := 1
			if deleted {
				w.deleteClaim("data")
				copies = 0
				w.eventually("the move to be undone", func() bool {
					restored := w.getPV(volume) // It is absent for a moment, while it is made again.
					return restored != nil && restored.Annotations[movedBy] == ""
				})
			}
			goOn()

			w.awaitTidy(map[*node]int{a: 1, b: copies})
			equal(w.world, "the policy", w.getPV(volume).Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimRetain)
			equal(w.world, "the data", a.read(volume), "ledger")
		})
	}
}

func TestFirstPassOutlivesTheSourcesNode(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	volume := w.application("db", a, "data")[0]
	a.write(volume, "ledger")
	w.protect("db")
	w.ask("data", b.name)
	w.awaitEvent("data", "MoveWaiting", "disruption budget")
	a.powerOff()
	a.remove()

	kept, why := w.awaitLastCopy()
	w.contains(why, a.name, "no longer exists", "until "+kept.Annotations["status."+ours+"copied-at"]+", and lacks")
	w.awaitExplained("pvc/data", "NodeLost", "older copy is on node "+b.name, kept.Name)
	equal(w.world, "deletes", len(b.deletes()), 0)

	w.editPV(kept.Name, func(v *pv) { v.Spec.ClaimRef = &corev1.ObjectReference{Namespace: w.name, Name: "salvaged"} })
	w.claim("salvaged", "1Gi")
	equal(w.world, "the data", string(must(os.ReadFile(filepath.Join(w.pathOf("salvaged", b), "data")))(w.world)), "ledger")
}

func TestMoveRevivedByARestoredEtcdKeepsTheOnlyCopy(t *testing.T) {
	w := withMoves(privateWorld(t))
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	volume := w.filled("data", a, "before")
	awaitStop, goOn := w.stopBefore("Evicting")
	w.ask("data", b.name)
	awaitStop()
	restore := must(w.control.BackUpEtcd(w.ctx))(w.world)
	goOn()
	w.awaitPhase("data", "Done")
	w.awaitTidy(map[*node]int{a: 0, b: 1})
	b.write(volume, "after")

	// Kubernetes asks for all its clients to be restarted after a restore.
	w.check(restore())
	w.check(w.leader.Restart())
	for _, n := range []*node{a, b} {
		n.kubelet.Stop()
		w.startKubelet(n)
		n.restartSidecar()
	}
	w.awaitPhase("data", "Failed", "etcd has been restored")
	_, why := w.awaitLastCopy()
	w.contains(why, "etcd was restored")
	w.awaitExplained("pvc/data", "VolumeMissing", b.name)
	equal(w.world, "the data", b.read(volume), "after")
}

func TestSourceIsKeptForAnImportedSnapshot(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.filled("data", a, "monday")
	w.snapshot("snap", "data", a)

	// As a backup tool does: the new content names the snapshot, and no volume.
	taken, contents := w.contentOf("snap"), w.snapshots().VolumeSnapshotContents()
	w.apply(`---
{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotContent, metadata: {name: WORLD-imported}, spec: {
  driver: DRIVER, deletionPolicy: Retain, source: {snapshotHandle: %q}, volumeSnapshotRef: {name: imported, namespace: WORLD}}}`, *taken.Status.SnapshotHandle)
	must(contents.Patch(w.ctx, taken.Name, types.MergePatchType, []byte(`{"spec":{"deletionPolicy":"Retain"}}`), metav1.PatchOptions{}))(w.world)
	w.deleteSnapshot("snap")
	w.check(contents.Delete(w.ctx, taken.Name, metav1.DeleteOptions{}))
	w.eventually("the first content to go", func() bool { return w.getContent(taken.Name) == nil })

	w.move("pvc/data")
	all := w.ownPVs()
	source := slices.IndexFunc(all, func(v pv) bool { return strings.HasSuffix(v.Name, "-source") })
	if source < 0 {
		t.Fatal("the old volume is gone")
	}
	w.awaitEvent(all[source].Name, "SourceKept", "1 snapshot")
	equal(w.world, "deletes", len(a.deletes()), 0)
	w.check(contents.Delete(w.ctx, w.name+"-imported", metav1.DeleteOptions{}))
	w.awaitTidy(map[*node]int{a: 0, b: 1})
}

func TestLeftoverOfAMoveIsOnlyAnOlderCopy(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable, retained)
	a, b := w.node("a", "10Gi", stableIDs), w.node("b", "10Gi", stableIDs)
	volume := w.filled("data", a, "stale")
	w.move("pvc/data")
	for _, leftover := range w.ownPVs() {
		if strings.HasSuffix(leftover.Name, "-source") {
			w.eventually("the leftover to be remembered", func() bool { return strings.Contains(a.recordOf(leftover.Name), "copied-at") })
			w.deletePV(leftover.Name)
		}
	}
	b.powerOff()
	b.remove()
	w.awaitExplained("pvc/data", "NodeLost", "older copy, left by a move, is on node "+a.name)

	w.rebuild(a)
	w.contains(w.adopt(a, "--yes"), "older copy of PV "+volume)
	awaitEqual(w.world, "the phase of its PV", func() corev1.PersistentVolumePhase { return w.ownPVs()[0].Status.Phase }, corev1.VolumeReleased)
	equal(w.world, "the data", a.read(volume), "stale")
}

func TestTargetThatMissedTheSwitchIsAdoptedUnderANewName(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	volume := w.bind("data", a)
	a.write(volume, "precious")
	awaitStop, goOn := w.stopBefore("Switching")
	w.ask("data", b.name)
	awaitStop()
	b.sidecar.Kill()
	goOn()
	w.eventually("the claim's PV to point to its new node", func() bool {
		pv := w.getPV(volume)
		return pv != nil && pv.Labels[routeLabel] == b.name
	})

	renamed := b.renamedTo("renamed", true)
	w.awaitExplained("pvc/data", "VolumeDisplaced", renamed.name)
	w.awaitOutput([]string{"adopt", "node/" + renamed.name}, "replace")
	w.adopt(renamed, "--yes")
	w.awaitBoundOn("data", renamed)
	equal(w.world, "the data", renamed.read(volume), "precious")
}
