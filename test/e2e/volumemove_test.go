package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func TestVolumeMoveWorksWithKubectlAndKeepsTheClaimBound(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	changes := must(w.api.CoreV1().PersistentVolumeClaims(w.name).Watch(w.ctx, metav1.ListOptions{FieldSelector: "metadata.name=data"}))(w.world)
	phases := make(chan []corev1.PersistentVolumeClaimPhase, 1)
	go func() {
		var seen []corev1.PersistentVolumeClaimPhase
		for change := range changes.ResultChan() {
			if c, isClaim := change.Object.(*pvc); isClaim {
				seen = append(seen, c.Status.Phase)
			}
		}
		phases <- slices.Compact(seen)
	}()

	w.createMove("db", `namespace: WORLD, claims: [" Data"]`)
	w.contains(must(w.kubectl("wait", "volumemove/db", "--for=condition=Succeeded", "--timeout", patience.String()))(w.world), "condition met")
	w.contains(must(w.kubectl("get", "volumemoves"))(w.world), "CLAIM", "PROGRESS", a.name, b.name, "Done")
	equal(w.world, "the downtime is given", w.volumeMoves()[0].Status.Downtime != nil, true)
	w.awaitWriting("data", b)
	changes.Stop()
	equal(w.world, "the claim's phases", <-phases, []corev1.PersistentVolumeClaimPhase{corev1.ClaimBound})

	out, _ := w.kubectl("patch", "volumemove/db", "--type=merge", `--patch={"spec": {"to": "other"}}`)
	w.contains(out, "only cancel can be changed")
}

func TestVolumeMoveThatCannotBeMadeSaysWhyAndTouchesNothing(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, _ := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("data", a)
	w.bind("denied", a, inClass(w.namedClass(w.name+"-pinned")))
	w.editPV(w.bind("held", a), func(v *pv) { v.Finalizers = append(v.Finalizers, "example.com/forever") })
	for name, c := range map[string]struct{ spec, cause string }{
		"namespace": {`namespace: "a/b", claims: [data]`, "not the name of a namespace"},
		"name":      {`namespace: WORLD, claims: ["../data"]`, "not the name of a claim"},
		"absent":    {`namespace: WORLD, claims: [absent]`, "there is no claim"},
		"node":      {`namespace: WORLD, claims: [data], to: nowhere`, "there is no node"},
		"class":     {`namespace: WORLD, claims: [denied]`, "move=allowed"},
		"finalizer": {`namespace: WORLD, claims: [held]`, "example.com/forever"},
	} {
		w.createMove(name, c.spec)
		ended := w.awaitEnd(name)
		equal(w.world, name, []any{ended.Status, ended.Reason}, []any{metav1.ConditionFalse, "Refused"})
		w.contains(ended.Message, c.cause)
	}
	for _, r := range w.proxy.Requests() {
		if r.Method == http.MethodPost && slices.Contains([]string{"pods", "persistentvolumes", "persistentvolumeclaims"}, r.Resource) {
			t.Errorf("the coordinator sent %s %s", r.Method, r.Path)
		}
	}
}

func TestMovesAreOffWithoutTheirCRD(t *testing.T) {
	plain := privateWorld(t)
	must(plain.kubectl("delete", "crd", "volumemoves.csi-node-provisioner.io"))(plain)
	w := withMoves(plain)
	w.class(movable)
	a, _ := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("data", a)
	w.awaitOutput([]string{"status", "--driver", w.driver}, "install the VolumeMove CRD")
	w.ask("data", "*")
	w.awaitEvent("data", "MoveRefused", "VolumeMove CRD")

	w.check(w.control.InstallMoveAPI(w.ctx))
	w.awaitPhase("data", "Done")
}

func TestPodIsBackSoonWhenItsLastPassCannotEnd(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		fault         func(w *moveWorld, a, b *node)
		reason, cause string
	}{
		"the target's kubelet dies": {func(_ *moveWorld, _, b *node) { b.kubelet.Stop() }, "MoveFailed", "undone"},
		"the order is refused": {func(w *moveWorld, _, _ *node) {
			w.proxy.Intercept(cluster.Writes("pods", http.MethodPatch), cluster.Forbid)
		}, "MoveFailed", "undone"},
		"the target is cordoned": {func(_ *moveWorld, _, b *node) {
			b.edit(func(n *corev1.Node) { n.Spec.Unschedulable = true })
		}, "MoveFailed", "no longer suits"},
		"moves are turned off": {func(w *moveWorld, _, _ *node) {
			w.check(w.leader.Stop(w.ctx))
			w.leader, w.proxy = w.startCoordinator("--heartbeat-interval=3s")
		}, "MoveCanceled", "turned off"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newMoveWorld(t, "--rescue-grace=10s")
			w.class(movable)
			a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
			w.application("db", a, "data")
			awaitStop, goOn := w.stopBefore("Syncing")
			w.ask("data", b.name)
			awaitStop()
			c.fault(w, a, b)
			goOn()
			w.awaitWriting("data", a)
			w.awaitEvent("data", c.reason, c.cause)
		})
	}
}

func TestOldVolumeWaitsForThePodToBeReady(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	awaitStop, goOn := w.stopBefore("Switching")
	w.ask("data", b.name)
	awaitStop()
	b.kubelet.Stop()
	goOn()
	w.awaitPhase("data", "Retiring", "pod db-0 to be Ready")
	w.awaitExplained("pvc/data", "Moving", "to be Ready")
	equal(w.world, "deletes", len(a.deletes()), 0)

	w.startKubelet(b)
	w.awaitWriting("data", b)
	w.awaitTidy(map[*node]int{a: 0, b: 1})
}

func TestResizeThatWaitsForKubeletOutlivesAMove(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	growsOnNode := configured(func(c *driver.Config) { c.NodeExpansionRequired = true })
	a, _ := w.node("a", "10Gi", growsOnNode, flags("--enable-resize")), w.node("b", "10Gi", growsOnNode)
	w.bind("data", a)
	w.resize("data", "2Gi")
	w.awaitResizeState("data", corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimFileSystemResizePending)

	// A moment of being Lost does this.
	awaitStop, goOn := w.stopBefore("Switching")
	w.ask("data", "*")
	awaitStop()
	must(w.kubectl("patch", "pvc/data", "--subresource=status", `--patch={"status": {"capacity": {"storage": "2Gi"}}}`))(w.world)
	goOn()
	w.awaitPhase("data", "Done")
	equal(w.world, "the size that kubelet is to grow from", w.getClaim("data").Status.Capacity.Storage().String(), "1Gi")
}

func TestMovesThatWaitHoldUpNoOthers(t *testing.T) {
	w := newMoveWorld(t, "--moves-per-node=1")
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	w.protect("db")
	w.ask("data", "*")
	w.awaitEvent("data", "MoveWaiting", "disruption budget")

	w.bind("idle", a)
	w.ask("idle", "*")
	w.awaitPhase("idle", "Done")
	w.editClaim("idle", func(c *pvc) { delete(c.Annotations, moveStatus) })
	w.awaitPhase("idle", "Done")
	w.awaitBoundOn("idle", b)
	equal(w.world, "the moves", len(w.volumeMoves()), 2)
}

// BenchmarkMovesAtOnce gives the coordinator's requests for each of so many moves between two nodes.
func BenchmarkMovesAtOnce(b *testing.B) {
	for _, count := range []int{20, 200} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			w := withMoves(worldFor(b), "--moves-per-node=8")
			w.class(movable)
			fast := flags("--kube-api-qps=100", "--kube-api-burst=200")
			from, _ := w.node("a", "1Ti", fast), w.node("b", "1Ti", fast)
			for i := range count {
				w.claim(fmt.Sprint("data", i), "1Gi", on(from))
			}
			for i := range count {
				w.awaitBound(fmt.Sprint("data", i))
			}
			before := len(w.proxy.Requests())
			b.ResetTimer()
			for i := range count {
				w.createMove(fmt.Sprint("data", i), fmt.Sprintf("namespace: WORLD, claims: [data%d]", i))
			}
			must(w.kubectl("wait", "volumemoves", "--all", "--for=jsonpath={.status.completedAt}", "--timeout=20m"))(w.world)
			b.StopTimer()
			done := slices.DeleteFunc(w.volumeMoves(), func(move v1alpha1.VolumeMove) bool { return move.Status.Phase != v1alpha1.Done })
			equal(w.world, "the moves that are Done", len(done), count)
			b.ReportMetric(float64(len(w.proxy.Requests())-before)/float64(count), "requests/move")
		})
	}
}
