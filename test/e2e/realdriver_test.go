package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// fill writes to a volume until its disk is full.
func fill(w *world, volume string) {
	file := must(os.Create(filepath.Join(volume, "data")))(w)
	for _, size := range []int{1 << 20, 1 << 10} {
		for err := error(nil); err == nil; {
			_, err = file.Write(make([]byte, size))
		}
		_ = file.Sync() // The disk is full.
	}
	w.check(file.Close())
}

func TestRealDriverFillsThePreferredNodeAndThenTheOthers(t *testing.T) {
	withRealDrivers(t, func(t *testing.T, d realDriver) {
		w := newWorld(t)
		w.class(parameters(d.parameters))
		w.trackCapacity()
		preferred, second, third := w.realNode("a", d), w.realNode("b", d), w.realNode("c", d)
		scale := func(replicas, fitting int) {
			start := time.Now()
			w.statefulSet("db", replicas, w.podSpec("", prefers(preferred)), w.newClaim("data", "80Mi"), w.newClaim("logs", "80Mi"))
			var pods []corev1.Pod
			if !w.poll(time.Minute, func() bool {
				pods = must(w.api.CoreV1().Pods(w.name).List(w.ctx, metav1.ListOptions{FieldSelector: "spec.nodeName!="}))(w).Items
				return len(pods) == fitting
			}) {
				w.Fatalf("%d of the %d replicas that fit are placed", len(pods), fitting)
			}
			w.Logf("%d of %d replicas are placed after %s", fitting, replicas, time.Since(start).Round(100*time.Millisecond))
		}

		// A thick disk has room for five volumes, and so for two replicas.
		scale(1, 1)
		if d.thin {
			fill(w, preferred.volumes()[0].Path)
			scale(7, 7)
			equal(w, "volumes on the full disk", len(preferred.volumes()), 2)
		} else {
			scale(7, 6)
		}
		awaitEqual(w, "volumes without a PV", func() (ids []string) {
			pvs := w.ownPVs()
			for _, volume := range slices.Concat(preferred.volumes(), second.volumes(), third.volumes()) {
				if !slices.ContainsFunc(pvs, func(v pv) bool { return v.Spec.CSI.VolumeHandle == volume.ID }) {
					ids = append(ids, volume.ID)
				}
			}
			return ids
		}, nil)
	})
}

func TestRealDriverHasItsVolumeMovedThereAndBack(t *testing.T) {
	withRealDrivers(t, func(t *testing.T, d realDriver) {
		w := newMoveWorld(t)
		w.class(parameters(d.parameters), movable)
		a, b := w.realNode("a", d), w.realNode("b", d)
		w.startKubelet(a)
		w.startKubelet(b)
		w.application("db", a, "data", small)
		for _, way := range [][2]*node{{a, b}, {b, a}} {
			from, to := way[0], way[1]
			w.move("pvc/data", "--to", to.name)
			w.awaitWriting("data", to)
			w.awaitTidy(map[*node]int{from: 0, to: 1})
		}
	})
}

func small(c *pvc) { c.Spec.Resources.Requests = sized("80Mi") }

// realFile returns the path of a file in a claim's volume, which must be on the node.
func (w *world) realFile(claim string, n *node) string {
	return filepath.Join(n.real.path(), w.awaitBoundOn(claim, n).Spec.CSI.VolumeHandle, "data")
}

func TestRealDriverRestoresASnapshotOnItsNode(t *testing.T) {
	withRealDrivers(t, func(t *testing.T, d realDriver) {
		if !d.snapshots {
			t.Skip("it takes no snapshots")
		}
		w := newWorld(t)
		w.class(parameters(d.parameters))
		a, b := w.realNode("a", d), w.realNode("b", d)
		w.bind("origin", a, small)
		w.check(os.WriteFile(w.realFile("origin", a), []byte("before"), 0o600))
		w.snapshot("nightly", "origin", a)
		w.check(os.WriteFile(w.realFile("origin", a), []byte("after"), 0o600))

		w.claim("restored", "80Mi", restoreOf("nightly"))
		w.pod("db", "restored", prefers(b))
		w.awaitPodOn("db", a)
		equal(w, "the restored data", string(must(os.ReadFile(w.realFile("restored", a)))(w)), "before")
		content := w.contentOf("nightly").Name
		w.deleteSnapshot("nightly")
		w.eventually("the snapshot to be deleted", func() bool { return w.getContent(content) == nil })
	})
}

func TestRealDriverGrowsAVolumeOrSaysThatItCannot(t *testing.T) {
	withRealDrivers(t, func(t *testing.T, d realDriver) {
		w := newWorld(t)
		w.class(parameters(d.parameters))
		a := w.realNode("a", d)
		volume := w.bind("data", a, small)
		if !d.resizes {
			w.resize("data", "1Gi") // A thin volume may have the size of its disk already.
			w.awaitExplained("pvc/data", "ResizeFailed", "EXPAND_VOLUME", "allowVolumeExpansion")
			return
		}
		w.resize("data", "160Mi")
		awaitEqual(w, "the PV's size", func() string { return w.getPV(volume).Spec.Capacity.Storage().String() }, "160Mi")
		w.awaitResizeState("data", corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimFileSystemResizePending)
	})
}

func TestRealDriverHasItsVolumeAdoptedUnderANewNodeName(t *testing.T) {
	withRealDrivers(t, func(t *testing.T, d realDriver) {
		w := newWorld(t, "--coordinator=false")
		w.class(parameters(d.parameters))
		w.startCoordinator()
		old := w.realNode("old", d)
		volume := w.bind("data", old, small)
		w.check(os.WriteFile(w.realFile("data", old), []byte("precious"), 0o600))
		old.awaitRemembered(volume)

		old.powerOff()
		old.real.process.Kill()
		old.remove()
		renamed := w.nodeWith("new", old.real)
		w.check(exec.CommandContext(w.ctx, "cp", "-al", filepath.Dir(old.journalDir()), filepath.Dir(renamed.socket)).Run())
		renamed.startReal()
		w.awaitExplained("pvc/data", "VolumeDisplaced", renamed.name)
		w.shell(w.advised("pvc/data", "csi-node-provisioner adopt") + " --yes")
		w.pod("db", "data")
		w.awaitPodOn("db", renamed)
		equal(w, "the data", string(must(os.ReadFile(w.realFile("data", renamed)))(w)), "precious")

		w.deletePod("db")
		w.deleteClaim("data")
		renamed.awaitVolumes(0)
	})
}
