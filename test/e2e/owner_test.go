package e2e

import (
	"os"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// losingReply has the node's next create take effect and tell nobody, and the repeats answer with code.
func (n *node) losingReply(code codes.Code) (mend func()) {
	n.driver.Inject("CreateVolume", driver.Fault{Times: 1, AfterEffect: true, Code: codes.Unavailable})
	return n.driver.Inject("CreateVolume", driver.Fault{Code: code})
}

// restore makes a PV again from a saved copy, as a backup tool does.
func (w *world) restore(saved *pv) {
	w.editPV(saved.Name, retain)
	w.deleteClaim(saved.Spec.ClaimRef.Name)
	w.deletePV(saved.Name)
	saved.ResourceVersion, saved.UID, saved.Status = "", "", corev1.PersistentVolumeStatus{}
	must(w.api.CoreV1().PersistentVolumes().Create(w.ctx, saved, metav1.CreateOptions{}))(w)
}

func TestOnlyTheCreatorDeletesAVolumeWithAWideAffinity(t *testing.T) {
	bothModes(t, func(w *world) {
		w.class()
		b, a := w.node("b", "10Gi", stableIDs), w.node("a", "10Gi", stableIDs, follower)
		name := w.legacy("wide", a, func(v *pv) {
			v.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values = []string{"at-a", "at-b"}
		})
		must(b.driver.AddVolume(driver.Volume{Name: name, Bytes: bytesOf("1Gi")}))(w) // Another volume, with the same ID.
		a.powerOff()
		w.deleteClaim("wide")
		w.eventually("the PV to be Released", func() bool { return w.getPV(name).Status.Phase == corev1.VolumeReleased })

		// A volume of b's own goes through the same queues afterwards.
		sentinel := w.getPV(w.bind("sentinel", b))
		w.deleteClaim("sentinel")
		w.awaitNoPV(sentinel.Name)
		for _, request := range b.deletes() {
			equal(w, "what b deletes", request.GetVolumeId(), sentinel.Spec.CSI.VolumeHandle)
		}
		equal(w, "the PV stays", w.pvStays(name), true)

		a.serve()
		a.restartSidecar()
		w.awaitNoPV(name)
		equal(w, "volumes on a and b", []int{len(a.driver.Volumes()), len(b.driver.Volumes())}, []int{0, 1})
		w.contains(a.sidecar.Log(), "its PV is Released under the Delete policy, and this node holds it")
	})
}

func TestCopyIsKeptByANodeThatMissedTheSwitchToRetain(t *testing.T) {
	t.Parallel()
	for name, args := range map[string][]string{"no coordinator": {"--routing=false", "--coordinator=false"}, "node made again": nil} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, args...)
			w.class(allowsEveryNode, immediate)
			a, b := w.node("a", "10Gi", stableIDs), w.node("b", "10Gi", stableIDs, follower)
			volume := w.claim("cache", "1Gi", everyNode, on(a))
			w.awaitBound("cache")
			b.awaitVolumes(1)
			b.powerOff()
			if args == nil {
				b.remove()
			}
			w.editPV(volume, retain)
			w.deleteClaim("cache")
			w.deletePV(volume)

			if args == nil {
				b.rejoin()
			}
			b.serve()
			b.restartSidecar()
			b.awaitSettled()
			equal(w, "copies on b", len(b.driver.Volumes()), 1)
			w.awaitEvent(b.name, "VolumeKept", volume, "cannot rule out")
		})
	}
}

func TestLiveCopySurvivesADriverThatDescribesItDifferently(t *testing.T) {
	w := newWorld(t, "--capacity-poll-interval=500ms")
	w.class(allowsEveryNode, immediate)
	a := w.node("a", "10Gi", stableIDs, noListing)
	volume := w.claim("cache", "1Gi", everyNode)
	w.awaitBound("cache")
	a.write(volume, "weights")
	a.driver.Inject("CreateVolume", driver.Fault{Edit: func(reply any) { reply.(*csi.CreateVolumeResponse).Volume.CapacityBytes -= 4 << 10 }})
	a.restartSidecar()
	// Each poll starts only once the reply to the last has been dealt with.
	before := len(a.creates())
	w.eventually("the copy to be asked for three more times", func() bool { return len(a.creates()) >= before+3 })
	equal(w, "deletes", len(a.deletes()), 0)
	equal(w, "the data", a.read(volume), "weights")
}

func TestOutdatedRecordDoesNotCondemnARetainedVolume(t *testing.T) {
	t.Parallel()
	// Each puts the directory out of the sidecar's reach, and returns how it comes back.
	for name, hide := range map[string]func(w *world, dir string) (mend func()){
		"unusable": func(w *world, dir string) func() {
			w.check(os.Rename(dir, dir+".aside"))
			w.check(os.WriteFile(dir, nil, 0o600)) // Unlike a mode, this stops root too.
			return func() {
				w.check(os.Remove(dir))
				w.check(os.Rename(dir+".aside", dir))
			}
		},
		"restored from a backup": func(w *world, dir string) func() {
			w.check(os.CopyFS(dir+".backup", os.DirFS(dir)))
			return func() {
				w.check(os.RemoveAll(dir))
				w.check(os.CopyFS(dir, os.DirFS(dir+".backup")))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.class(retained)
			a := w.node("a", "10Gi")
			volume := a.crashMidCreate("data")
			mend := hide(w, a.journalDir())
			a.restartSidecar()
			w.awaitBoundOn("data", a)
			a.write(volume, "ledger")
			w.deleteClaim("data")
			w.deletePV(volume)

			a.sidecar.Kill()
			mend()
			a.restartSidecar()
			a.awaitSettled()
			equal(w, "the data", a.read(volume), "ledger")
			w.awaitEvent(a.name, "VolumeKept", volume)
		})
	}
}

func TestWipedStateDirectoryIsReportedAndWrittenAgain(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	awaitCall, release := a.hold("CreateVolume", true)
	w.claim("data", "1Gi", on(a))
	awaitCall()
	w.check(os.RemoveAll(a.journalDir()))
	w.awaitEvent(a.name, "JournalLost", "preStop", "--state-dir")
	w.awaitMetric(a.sidecar, metric+"journal_durable", 0)
	w.eventually("the open record to be back", func() bool { return len(a.records()) == 1 })

	a.sidecar.Kill()
	release()
	w.deleteClaim("data")
	a.restartSidecar()
	a.awaitVolumes(0)
}

func TestStateDirectoryWipedBetweenRunsIsReported(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	w.eventually("a heartbeat", func() bool { return a.report() != "" })
	a.sidecar.Kill()
	w.check(os.RemoveAll(a.journalDir()))
	a.restartSidecar()
	w.awaitEvent(a.name, "JournalLost", "empty at the last start", "--state-dir")
	w.awaitMetric(a.sidecar, metric+"journal_durable", 0)
}

func TestVolumeHiddenBehindResourceExhaustedIsNotForgotten(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	mend := a.losingReply(codes.ResourceExhausted)
	volume := w.claim("data", "1Gi", on(a))
	w.awaitReleased("data")
	w.deleteClaim("data")
	w.eventually("the failed cleanup to be reported", func() bool { return strings.Contains(a.sidecar.Log(), "repeat the create of "+volume) })
	equal(w, "open records", len(a.records()), 1)

	mend()
	a.awaitVolumes(0)
	a.awaitSettled()
}

func TestReleasedVolumeThatNoNodeOwnsSaysHowToFinish(t *testing.T) {
	bothModes(t, func(w *world) {
		w.args = append(w.args, brisk...)
		w.class(followsPod)
		b, a := w.node("b", "10Gi", noTopology), w.node("a", "10Gi", noTopology, follower)
		volume := w.bind("data", a)
		a.powerOff()
		a.remove()
		w.deleteClaim("data")
		w.awaitEvent(volume, "VolumeFailedDelete", "no node affinity", "remove its finalizer")
		equal(w, "deletes on the other node", len(b.deletes()), 0)

		w.forcePV(volume)
	})
}

func TestInlineVolumeIsNoOrphan(t *testing.T) {
	w := newWorld(t, "--audit-interval=1s")
	w.class()
	a := w.node("a", "10Gi", like("host-path"))
	stray := must(a.driver.AddVolume(driver.Volume{Name: "stray", Bytes: 1}))(w)
	w.awaitEvent(a.name, "VolumeOrphaned", stray.ID, "It is kept")
	equal(w, "orphans", len(w.events(a.name, "VolumeOrphaned")), 1)
}

func TestPVRestoredWithoutItsClaimDeletesNothingUntilToldTo(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	saved := w.getPV(w.bind("data", a))
	a.awaitRemembered(saved.Name)
	original := string(saved.UID)
	w.restore(saved)
	w.awaitEvent(saved.Name, "VolumeFailedDelete", "restored from a backup", original)
	equal(w, "deletes", len(a.deletes()), 0)

	w.editPV(saved.Name, func(v *pv) { v.Annotations["status."+ours+"replaces"] = " " + original })
	w.awaitNoPV(saved.Name)
	a.awaitVolumes(0)
}
