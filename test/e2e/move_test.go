package e2e

import (
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func TestMoveTakesAPodsVolumesThereAndBack(t *testing.T) {
	t.Parallel()
	for name, options := range map[string][]nodeOption{"with one ID on both nodes": {stableIDs}, "with new IDs": nil} {
		t.Run(name, func(t *testing.T) {
			w := newMoveWorld(t)
			w.class(movable, parameters(map[string]string{"csi.storage.k8s.io/secret-name": "${pvc.name}", "csi.storage.k8s.io/secret-namespace": "${pvc.namespace}"}))
			w.secret("data", "open sesame")
			w.secret("logs", "open sesame")
			w.attributes("fast", "iops")
			options = append(options, needsPassword("open sesame"), flags("--enable-resize", "--audit-interval=1s"))
			a, b := w.node("a", "10Gi", options...), w.node("b", "10Gi", options...)
			volumes := w.application("db", a, "data logs", func(c *pvc) { c.Spec.VolumeAttributesClassName = new(w.name + "-fast") })
			w.editPV(volumes[0], func(v *pv) { v.Labels["team"] = "shop" })
			uid := w.getClaim("data").UID

			w.contains(w.move("pvc/data", "--dry-run"), "data  "+a.name+" → "+b.name+"  Planned", "logs", "copied while its pods run", "evicts pod db-0")
			equal(w.world, "moves after a dry run", len(w.volumeMoves()), 0)
			w.contains(w.move("pvc/data"), "Done")
			w.awaitWriting("data", b)
			w.awaitWriting("logs", b)
			w.awaitTidy(map[*node]int{a: 0, b: 2})
			w.awaitEvent("data", "MoveSucceeded", b.name)
			w.awaitAttributes("data", "fast")
			moved := w.awaitBound("data")
			equal(w.world, "the claim's UID and node, and its PV's name, label and policy",
				[]any{w.getClaim("data").UID, w.selected("data"), moved.Name, moved.Labels["team"], moved.Spec.PersistentVolumeReclaimPolicy},
				[]any{uid, b.name, volumes[0], "shop", corev1.PersistentVolumeReclaimDelete})
			b.file(volumes[0]) // The driver was given the same name.
			equal(w.world, "the attributes", b.driver.Volumes()[0].MutableParameters, map[string]string{"iops": "fast"})

			w.resize("data", "2Gi")
			w.awaitSize("data", "2Gi")
			w.move("PVC", "logs", "--to", " "+strings.ToUpper(a.name))
			w.awaitWriting("data", a)
			w.awaitTidy(map[*node]int{a: 2, b: 0})
			w.awaitSize("data", "2Gi")

			w.statefulSet("db", 0, w.podSpec("data logs"))
			w.deleteClaim("data")
			w.deleteClaim("logs")
			w.awaitTidy(map[*node]int{a: 0, b: 0})
			for _, n := range []*node{a, b} {
				awaitEqual(w.world, "what the node remembers", n.remembered, nil)
				equal(w.world, "volumes taken for orphans", len(w.events(n.name, "VolumeOrphaned")), 0)
			}
			equal(w.world, "volumes taken for missing", len(w.events(volumes[0], "VolumeMissing")), 0)
		})
	}
}

func TestMoveShowsItsProgressAndCanBeCalledOff(t *testing.T) {
	w := newMoveWorld(t, "--mover-bandwidth=64Ki")
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	a.write(w.application("db", a, "data")[0], strings.Repeat("x", 32<<20))

	w.move("pvc/data", "--wait=false")
	w.awaitOutput([]string{"status", "--driver", w.driver}, "Moves:", "Copying", "░", "of 32", "left")
	w.awaitExplained("pvc/data", "Moving", b.name)
	w.awaitMetric(w.leader, metric+"moves", 1)
	w.contains(w.move("pvc/data", "--cancel"), "Canceled")
	w.awaitTidy(map[*node]int{a: 1, b: 0})
	w.awaitWriting("data", a)
	awaitEqual(w.world, "the status", func() string { return w.getClaim("data").Annotations[moveStatus] }, "")
}

func TestMoveKeepsDisruptionBudgetsAndStartsOverAfterAResize(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi", flags("--enable-resize")), w.node("b", "10Gi")
	w.application("db", a, "data")
	lift := w.protect("db")

	w.ask("data", "*")
	w.awaitEvent("data", "MoveWaiting", "disruption budget")
	w.awaitWriting("data", a)
	w.resize("data", "2Gi")
	w.awaitEvent("data", "MoveCanceled", "size")
	lift()
	w.awaitPhase("data", "Done")
	w.awaitWriting("data", b)
	w.awaitTidy(map[*node]int{a: 0, b: 1})
	equal(w.world, "the new volume's size", b.driver.Volumes()[0].Bytes, bytesOf("2Gi"))
	w.throughout(aWhile, "an annotation that stays moves nothing again", func() bool { return len(a.driver.Volumes()) == 0 })
}

func TestMoveIsUndoneUntilItsCommitAndFinishedAfterIt(t *testing.T) {
	t.Parallel()
	cancel := func(w *moveWorld, _, _ *node) { w.withdraw("data") }
	lose := func(n *node) { n.powerOff(); n.remove() }
	for name, c := range map[string]struct {
		before string
		mishap func(w *moveWorld, a, b *node)
		moves  bool
		// left counts the volumes on a and b, or is -1 for a node that is gone.
		left [2]int
	}{
		"a cancel in the last pass":        {"Switching", cancel, false, [2]int{1, 0}},
		"a cancel after the commit":        {"Retiring", cancel, true, [2]int{0, 1}},
		"the target goes in the last pass": {"Switching", func(_ *moveWorld, _, b *node) { lose(b) }, false, [2]int{1, -1}},
		"the source goes after the commit": {"Retiring", func(_ *moveWorld, a, _ *node) { lose(a) }, true, [2]int{-1, 1}},
		"the fenced PV is deleted":         {"Switching", func(w *moveWorld, _, _ *node) { w.dropPV("data") }, false, [2]int{1, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			w := newMoveWorld(t, shortLoss)
			w.class(movable, expendable)
			a, b := w.node("a", "10Gi", stableIDs), w.node("b", "10Gi", stableIDs)
			w.application("db", a, "data")
			awaitStop, goOn := w.stopBefore(c.before)
			w.ask("data", b.name)
			awaitStop()
			equal(w.world, "the claim's phase", w.getClaim("data").Status.Phase, corev1.ClaimBound)
			c.mishap(w, a, b)
			left := map[*node]int{a: c.left[0], b: c.left[1]}
			maps.DeleteFunc(left, func(_ *node, count int) bool { return count < 0 })
			if !c.moves {
				w.awaitTidy(left)
			}
			goOn()

			w.awaitTidy(left)
			w.awaitWriting("data", map[bool]*node{false: a, true: b}[c.moves])
			equal(w.world, "the policy", w.awaitBound("data").Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
		})
	}
}

// dropPV asks for a claim's PV to be deleted, and does not wait.
func (w *moveWorld) dropPV(claim string) {
	w.check(w.api.CoreV1().PersistentVolumes().Delete(w.ctx, w.getClaim(claim).Spec.VolumeName, metav1.DeleteOptions{}))
}

func TestSourceIsKeptIfTheTargetDiesAtTheCommit(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("data", a)
	awaitStop, goOn := w.stopBefore("Retiring")
	w.ask("data", b.name)
	awaitStop()
	b.powerOff()
	b.remove()
	goOn()
	w.awaitEvent("data", "MoveFailed", "kept as PV", "no longer exists")
	w.throughout(aWhile, "the source stays", func() bool { return len(a.driver.Volumes()) == 1 })
}

func TestClaimDeletedDuringAMoveLeavesNothing(t *testing.T) {
	t.Parallel()
	for _, phase := range []string{"Evicting", "Switching", "Retiring"} {
		t.Run("before "+phase, func(t *testing.T) {
			w := newMoveWorld(t)
			w.class(movable)
			a, b := w.node("a", "10Gi", stableIDs), w.node("b", "10Gi", stableIDs)
			w.bind("data", a)
			awaitStop, goOn := w.stopBefore(phase)
			w.ask("data", b.name)
			awaitStop()
			w.deleteClaim("data")
			goOn()
			w.awaitTidy(map[*node]int{a: 0, b: 0})
		})
	}
}

func TestMoveSurvivesAKillAfterEachWrite(t *testing.T) {
	w := newMoveWorld(t, "--heartbeat-interval=1s")
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")

	written := make(chan struct{}, 1)
	ofTheMove := func(r *http.Request) bool {
		return cluster.Writes("volumemoves")(r) || cluster.Writes("configmaps")(r) || cluster.Writes("persistentvolumes", http.MethodPost, http.MethodPut, http.MethodDelete)(r)
	}
	w.proxy.Intercept(ofTheMove, func(rw http.ResponseWriter, r *http.Request, forward http.Handler) {
		reply := httptest.NewRecorder()
		if forward.ServeHTTP(reply, r); reply.Code < http.StatusMultipleChoices {
			w.leader.Kill()
			written <- struct{}{}
		}
		rw.WriteHeader(reply.Code)
	})
	w.ask("data", b.name)
	kills := 0
	for len(a.driver.Volumes()) > 0 {
		w.eventually("the next write, or the end", func() bool { return len(written) > 0 || len(a.driver.Volumes()) == 0 })
		if len(written) > 0 {
			<-written
			kills++
			w.check(w.leader.Restart())
		}
	}
	w.awaitWriting("data", b)
	if kills < 12 {
		t.Errorf("the coordinator was killed only %d times", kills)
	}
}

func TestMoveThatCannotBeMadeFailsBeforeAnyEviction(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	pod := w.podUID("db-0")
	fails := func(cause string) {
		out, err := w.command("move", "pvc/data", "--to", b.name)
		equal(w.world, "the command fails", err != nil, true)
		w.contains(out, "Failed", cause)
		w.awaitExplained("pvc/data", "MoveFailed", cause)
		w.awaitTidy(map[*node]int{a: 1, b: 0})
	}

	// The target's directory is a file, so no copy can succeed.
	mend := b.driver.Inject("CreateVolume", driver.Fault{Edit: func(any) {
		path := b.driver.Volumes()[0].Path
		_, _ = os.Remove(path), os.WriteFile(path, nil, 0o600)
	}})
	fails("the copy failed 3 times")
	mend()
	b.driver.Inject("CreateVolume", driver.Fault{Code: codes.ResourceExhausted})
	fails("could not make a volume")
	equal(w.world, "the pod", w.podUID("db-0"), pod)
}

func TestDriverThatAnswersWithTheSourceLosesNothing(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("data", a)
	b.driver.Inject("CreateVolume", driver.Fault{Edit: func(reply any) {
		reply.(*csi.CreateVolumeResponse).Volume.AccessibleTopology = []*csi.Topology{{Segments: a.config.Topology}}
	}})
	w.ask("data", b.name)
	w.eventually("the create to be repeated", func() bool { return len(b.creates()) > 1 })
	w.move("pvc/data", "--cancel")
	b.awaitSettled()
	equal(w.world, "deletes", len(b.deletes()), 0)
}

func TestMoveNodeEmptiesItAndSaysWhatItCannotMove(t *testing.T) {
	w := newMoveWorld(t, "--moves-per-node=1")
	w.class(movable)
	pinned := w.namedClass(w.name + "-pinned")
	a, b := w.node("a", "100Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	w.bind("idle", a, func(c *pvc) {
		c.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
		c.Spec.AccessModes[0] = corev1.ReadWriteOncePod
	})
	w.bind("denied", a, inClass(pinned))
	w.bind("choosy", a)
	w.pod("choosy", "choosy", requires(a))
	w.claim("huge", "50Gi", on(a))
	w.awaitBound("huge")
	w.check(os.WriteFile(filepath.Join(w.pathOf("idle", a), driver.BlockFile), []byte("boot sector"), 0))

	out, err := w.command("move", "node/"+a.name)
	equal(w.world, "the command fails", err != nil, true)
	w.contains(out, "3 of 5 claims stay", "Queued", "is not annotated", "does not match the node selector", "largest free space")
	w.awaitWriting("data", b)
	device := must(os.Open(filepath.Join(w.pathOf("idle", b), driver.BlockFile)))(w.world)
	equal(w.world, "the start of the device", string(must(io.ReadAll(io.LimitReader(device, 12)))(w.world)), "boot sector\x00")
	w.check(device.Close())
	w.awaitTidy(map[*node]int{a: 3, b: 2})

	w.ask("denied", b.name)
	w.awaitEvent("denied", "MoveRefused", "move=allowed")
	w.ask("huge", "Nowhere ")
	w.awaitExplained("pvc/huge", "MoveRefused", "no node")
}

func TestMovesAreOffWithoutAnImage(t *testing.T) {
	w := newWorld(t)
	w.class(movable)
	w.bind("data", w.node("a", "10Gi"))
	w.awaitOutput([]string{"move", "pvc/data"}, "moves are off", "stay where they are")
	w.editClaim("data", note(moveTo, "*"))
	w.awaitEvent("data", "MoveRefused", "--mover-image")
}

func TestSourceIsKeptUnderRetainAndForItsSnapshots(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi", stableIDs), w.node("b", "10Gi", stableIDs)
	kept := w.bind("kept", a, inClass(w.namedClass(w.name+"-keep", movable, retained)))
	a.write(kept, "as it was")
	a.write(w.bind("snapped", a), "monday")
	w.snapshot("snap", "snapped", a)

	w.contains(w.move("node/"+a.name), "its reclaim policy is Retain")
	w.throughout(aWhile, "both sources stay", func() bool { return len(a.driver.Volumes()) == 2 })
	w.snapshot("after", "snapped", b)
	w.deleteSnapshot("snap")
	w.awaitTidy(map[*node]int{a: 1, b: 2})

	// The way back must not end in the volume that was kept, although that has the claim's volume name.
	b.write(kept, "as it is")
	w.move("pvc/kept", "--to", a.name)
	equal(w.world, "the two volumes", []string{a.read(kept), string(must(os.ReadFile(filepath.Join(w.pathOf("kept", a), "data")))(w.world))}, []string{"as it was", "as it is"})
}

func TestCopiesAreMovedToPodsThatCannotRunAtTheSource(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	a.write(w.bind("golden", a), "image")
	w.snapshot("snap", "golden", a)
	w.claim("clone", "2Gi", cloneOf("golden"))
	w.claim("restore", "1Gi", restoreOf("snap"))
	w.claim("scratch", "1Gi")
	w.pod("vm", "clone restore scratch", requires(b))
	w.pod("early", "now", requires(b))
	w.claim("now", "1Gi", cloneOf("golden"), inClass(w.namedClass(w.name+"-now", movable, immediate)))

	for _, claim := range []string{"clone", "restore", "now"} {
		w.awaitEvent(claim, "MoveSucceeded")
		equal(w.world, claim, b.read(w.awaitBoundOn(claim, b).Name), "image")
	}
	w.awaitPodOn("vm", b)
	w.awaitTidy(map[*node]int{a: 1, b: 4})
	w.deletePod("early")
	w.deleteClaim("now")
	b.awaitVolumes(3)
}

func TestCloneFollowsASourceThatMovesBeforeItIsMade(t *testing.T) {
	t.Parallel()
	for name, to := range map[string]int{"to the pod's node": 1, "to a third node": 2} {
		t.Run(name, func(t *testing.T) {
			w := newMoveWorld(t)
			w.class(movable)
			nodes := []*node{w.node("a", "10Gi"), w.node("b", "10Gi"), w.node("c", "10Gi")}
			a, b := nodes[0], nodes[1]
			a.write(w.bind("golden", a), "image")
			awaitStop, goOn := w.stopWrite(cluster.Writes("persistentvolumeclaims", http.MethodPost), `"filled":true`)
			w.claim("clone", "1Gi", cloneOf("golden"))
			w.pod("vm", "clone", requires(b))
			awaitStop()

			w.move("pvc/golden", "--to", nodes[to].name)
			goOn()
			equal(w.world, "the clone", b.read(w.awaitBoundOn("clone", b).Name), "image")
			w.awaitPodOn("vm", b)
			volumes := map[*node]int{a: 0, b: 1, nodes[2]: 0}
			volumes[nodes[to]]++
			w.awaitTidy(volumes)
		})
	}
}

func TestExplainGivesTheMoveThatMendsASplit(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("data", a)
	w.bind("logs", b)
	w.pod("db", "data logs")
	w.awaitExplained("pod/db", "VolumesSplit", "move pvc/logs -n "+w.name+" --to "+a.name)
	w.move("pvc/logs", "--to", a.name)
	w.awaitWriting("logs", a)
}
