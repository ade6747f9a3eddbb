package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func (w *moveWorld) limitDowntime(value string) {
	patch := `{"metadata": {"annotations": {"` + ours + `max-downtime": "` + value + `"}}}`
	must(w.api.StorageV1().StorageClasses().Patch(w.ctx, w.name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}))(w.world)
}

func (w *moveWorld) movers() []corev1.Pod {
	return must(w.api.CoreV1().Pods(w.name).List(w.ctx, metav1.ListOptions{LabelSelector: movedBy}))(w.world).Items
}

func TestPodIsEvictedOnlyOnceTheLastPassShouldFit(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable, classNote("max-downtime", "soon"))
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	pod := w.podUID("db-0")

	w.createMove("malformed", "namespace: WORLD, claims: [data]")
	refusal := w.awaitEnd("malformed")
	w.contains(refusal.Reason+refusal.Message, "Refused", "max-downtime", `"soon"`)

	w.limitDowntime("1ms")
	w.awaitOutput([]string{"move", "pvc/data", "--dry-run"}, "at most 1ms")
	w.ask("data", b.name)
	w.awaitPhase("data", "Evicting", "the last pass to fit", `"expectedDowntime"`)
	w.awaitOutput([]string{"move", "pvc/data", "--dry-run"}, "expect a restart and")
	equal(w.world, "the pod", w.podUID("db-0"), pod)

	w.limitDowntime(" 1 M ")
	w.awaitPhase("data", "Done", `"downtime"`)
	w.awaitWriting("data", b)
}

func TestMoveThatCannotFitItsDowntimeEndsWithoutAnEviction(t *testing.T) {
	w := newMoveWorld(t, "--rescue-grace=1500ms")
	w.class(movable, classNote("max-downtime", "1ms"))
	a, _ := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	pod := w.podUID("db-0")
	w.createMove("db", "namespace: WORLD, claims: [data]")
	w.contains(w.awaitEnd("db").Message, "would take")
	equal(w.world, "the pod", w.podUID("db-0"), pod)
}

func TestLastPassThatOverrunsIsUndone(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable, classNote("max-downtime", "5s"))
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	awaitStop, goOn := w.stopBefore("Syncing")
	w.ask("data", b.name)
	awaitStop()
	w.check(syscall.Kill(b.kubelet.Movers()[0].PID(), syscall.SIGSTOP))
	goOn()
	w.awaitEvent("data", "MoveFailed", "overran", "5s")
	w.awaitWriting("data", a)
}

func TestMoveThatWaitsKeepsItsCopyFreshWithOnePairOfMovers(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	lift := w.protect("db")
	w.ask("data", b.name)
	w.awaitEvent("data", "MoveWaiting", "disruption budget")
	first := w.movers()
	sender := first[slices.IndexFunc(first, func(pod corev1.Pod) bool { return strings.HasSuffix(pod.Name, "send") })]
	equal(w.world, "the sender's volume source is read-only", sender.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly, true)

	w.check(os.WriteFile(filepath.Join(w.pathOf("data", a), "table"), []byte("rewritten"), 0o600))
	w.eventually("the table to reach the target", func() bool {
		copied, _ := os.ReadFile(filepath.Join(b.driver.Volumes()[0].Path, "table"))
		return string(copied) == "rewritten"
	})

	awaitStop, goOn := w.stopBefore("Switching")
	lift()
	awaitStop()
	last := w.movers()
	equal(w.world, "the movers of the last pass", []types.UID{last[0].UID, last[1].UID}, []types.UID{first[0].UID, first[1].UID})
	goOn()
	w.awaitPhase("data", "Done")
	w.awaitWriting("data", b)
}

func TestVolumeWhosePodIsDownIsCopiedAtOnceAndUnthrottled(t *testing.T) {
	for name, running := range map[string]bool{"from the start": false, "from the middle of the first pass": true} {
		t.Run(name, func(t *testing.T) {
			w := newMoveWorld(t, "--mover-bandwidth=1Ki", "--rescue-grace=6s")
			w.class(movable)
			a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
			a.write(w.bind("data", a), strings.Repeat("x", 8<<20))
			if running {
				w.pod("db", "data")
				w.awaitWriting("data", a)
			}
			w.ask("data", b.name)
			if running {
				w.awaitPhase("data", "Copying", `"total"`)
				w.deletePod("db")
			}
			w.awaitPhase("data", "Done")
		})
	}
}

func TestDeviceThatItsDriverStagesHasNoLivePass(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable, classNote("max-downtime", "1m"))
	stages := configured(func(c *driver.Config) { c.ClaimsToStage = true })
	a, b := w.node("a", "10Gi", stages), w.node("b", "10Gi", stages)
	w.bind("disk", a, func(c *pvc) { c.Spec.VolumeMode = new(corev1.PersistentVolumeBlock) })
	w.statefulSet("vm", 1, w.podSpec("disk"))
	w.awaitPodOn("vm-0", a)
	w.awaitOutput([]string{"move", "pvc/disk", "--dry-run"}, "all copied while its pods are down")

	w.ask("disk", b.name)
	w.awaitEvent("disk", "MoveWaiting", "its downtime cannot be foreseen")
	equal(w.world, "the movers", len(w.movers()), 1)
	noLimit := `{"metadata": {"annotations": {"` + ours + `max-downtime": null}}}`
	must(w.api.StorageV1().StorageClasses().Patch(w.ctx, w.name, types.MergePatchType, []byte(noLimit), metav1.PatchOptions{}))(w.world)
	w.awaitPhase("disk", "Done")
	w.awaitPodOn("vm-0", b)
}
