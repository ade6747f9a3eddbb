package e2e

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// advised returns the command in explain's advice that starts with some words.
func (w *world) advised(target, start string) string {
	w.Helper()
	var e struct{ Advice string }
	w.check(json.Unmarshal([]byte(must(w.command("explain", target, "-o", "json"))(w)), &e))
	found := regexp.MustCompile(`: (` + start + `.*?)(\. |\.?$| \()`).FindStringSubmatch(e.Advice)
	if found == nil {
		w.Fatalf("%q has no command that starts with %q", e.Advice, start)
	}
	return found[1]
}

func TestABlockedMoveIsCalledOffAsAdvised(t *testing.T) {
	w, a, b := guardedMoveWorld(t)
	w.application("db", a, "data")
	w.protect("db")
	w.ask("data", b.name)
	w.awaitExplained("pvc/data", "MoveBlocked")
	w.shell(w.advised("pvc/data", "csi-node-provisioner move"))
	w.awaitVerdict(0, "pvc/data")
	w.awaitWriting("data", a)
	w.awaitTidy(map[*node]int{a: 1, b: 0})
}

func TestAFailedMoveIsTriedAgainAsAdvised(t *testing.T) {
	w, a, b := guardedMoveWorld(t)
	w.application("db", a, "data")
	mend := b.driver.Inject("CreateVolume", driver.Fault{Code: codes.ResourceExhausted})
	w.ask("data", b.name)
	w.awaitExplained("pvc/data", "MoveFailed")
	mend()
	c := w.node("c", "10Gi")
	b.cordon(true)
	w.shell(w.advised("pvc/data", "csi-node-provisioner move"))
	w.awaitWriting("data", c)
}

func TestSplitVolumesAreBroughtTogetherAsAdvised(t *testing.T) {
	w, a, b := guardedMoveWorld(t)
	w.bind("data", a)
	w.bind("wal", b)
	w.statefulSet("db", 1, w.podSpec("data wal"))
	w.awaitExplained("pod/db-0", "VolumesSplit")
	w.shell(w.advised("pod/db-0", "csi-node-provisioner move"))
	w.awaitScheduled("db-0")
	w.awaitVerdict(0, "pod/db-0")
}

func TestAClaimLeavesASilentNodeAsAdvised(t *testing.T) {
	w := newWorld(t, "--routing=false")
	w.class(immediate)
	a, driverless := w.node("a", "10Gi"), w.bareNode("b", "10Gi")
	w.claim("data", "1Gi", on(driverless))
	w.awaitExplained("pvc/data", "SelectedNodeUnserved")
	w.shell(w.advised("pvc/data", "kubectl annotate"))
	w.awaitBoundOn("data", a)
}

func TestAVolumeIsAdoptedAsAdvised(t *testing.T) {
	t.Parallel()
	for _, reason := range []string{"VolumeDisplaced", "PVMissing"} {
		t.Run(reason, func(t *testing.T) {
			w := newWorld(t, "--coordinator=false")
			w.class(retained)
			w.startCoordinator()
			a := w.node("a", "10Gi")
			volume := w.bind("data", a)
			a.awaitRemembered(volume)
			if reason == "PVMissing" {
				w.forcePV(volume)
			} else {
				a = a.renamedTo("b", true)
			}
			w.awaitExplained("pvc/data", reason)
			command := w.advised("pvc/data", "csi-node-provisioner adopt")
			w.contains(w.shell(command), "--yes")
			w.shell(command + " --yes")
			w.awaitExplained("pvc/data", "Bound", a.name)
		})
	}
}

func TestAMistypedSizeCanBeTakenBack(t *testing.T) {
	if !cluster.AtLeast("1.32") {
		t.Skip("the API server does not let a request be lowered")
	}
	w := newWorld(t, "--enable-resize", "--retry-interval-max=1s")
	w.class(allowing(w.readyLabel()))
	a := w.node("a", "10Gi")
	w.bind("data", a)
	w.resize("data", "60Gi")
	w.awaitExplained("pvc/data", "ResizeFailed", "csi-node-provisioner move pvc/data")
	w.awaitVerdict(2, "pvc/data")
	w.shell(strings.Replace(w.advised("pvc/data", "kubectl patch pvc"), "SIZE", "6Gi", 1))
	w.awaitSize("data", "6Gi")
	w.awaitVerdict(0, "pvc/data")
}

func TestAClaimWithoutAClassTakesTheDefault(t *testing.T) {
	w := privateWorld(t) // A default class would reach other tests' claims.
	w.class(immediate)
	a := w.node("a", "10Gi")
	w.claim("data", "1Gi", func(c *pvc) { c.Spec.StorageClassName = nil })
	w.awaitExplained("pvc/data", "ClassMissing")
	w.shell(strings.Replace(w.advised("pvc/data", "kubectl annotate"), "NAME", w.name, 1))
	w.awaitBoundOn("data", a)
}

func TestAHeldNodeIsEmptiedAsAdvised(t *testing.T) {
	w := newMoveWorld(t, blockerArgs...)
	w.class(movable)
	a, b := w.node("a", "10Gi", managed), w.node("b", "10Gi")
	w.application("db", a, "data")
	w.awaitHeld(a)
	d := w.startDrain(a, a.switchOff)
	w.awaitOutput([]string{"explain", "node/" + a.name}, "move node/"+a.name)
	w.shell(w.advised("node/"+a.name, "csi-node-provisioner move node/"))
	d.await()
	w.awaitWriting("data", b)
}

func TestASnapshotIsSentToANodeAsAdvised(t *testing.T) {
	w := newWorld(t)
	w.class(immediate, classNote("every-node", "allowed"))
	a := w.node("a", "10Gi", stableIDs)
	a.startSnapshotter()
	w.claim("cache", "1Gi", note(ours+"every-node", "true"))
	w.awaitBound("cache")
	w.askForSnapshot("snap", "cache")
	w.awaitExplained("volumesnapshot/snap", "SnapshotUnserved")
	w.shell(strings.Replace(w.advised("volumesnapshot/snap", "kubectl label"), "NODE", a.name, 1))
	w.awaitSnapshotReady("snap")
}
