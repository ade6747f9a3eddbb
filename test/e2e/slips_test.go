package e2e

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// tenant returns the world as it is seen from another namespace.
func (w *world) tenant() *world {
	other := *w
	other.name = w.name + "-tenant"
	must(w.api.CoreV1().Namespaces().Create(w.ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: other.name}}, metav1.CreateOptions{}))(w)
	return &other
}

func TestMoveOfANodeKeepsToTheNamespaceGiven(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	tenant := w.tenant()
	w.bind("ours", a)
	tenant.bind("theirs", a, inClass(w.name))

	out := w.move("Nodes/"+a.name, "--to", "no/"+b.name, "--wait=false")
	w.contains(out, w.name+"/ours", "Claims of other namespaces on node "+a.name+": 1")
	moves := w.volumeMoves()
	equal(w.world, "the moves", len(moves), 1)
	equal(w.world, "its claims", moves[0].Spec.Claims, []string{"ours"})
	equal(w.world, "how it ends", w.awaitEnd(moves[0].Name).Reason, "Done")
}

func TestWhatIsTypedOnABoundClaimIsAnsweredAndShownAsText(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	w.bind("data", a)
	w.statefulSet("db", 0, w.podSpec(""))
	w.awaitExplained("statefulsets.apps/db", "Bound")

	w.editClaim("data", note(ours+"moveto", "b"))
	w.awaitEvent("data", "InvalidAnnotation", "moveto is not known", "write "+moveTo)
	w.awaitExplained("pvc/data", "Bound", "moveto is not known")

	a.sidecar.Kill() // It would take the forged status away.
	w.editClaim("data", note(moveStatus, `{"phase":"Copying","to":"b\u009b2J","message":"\u001b]0;title\u0007\nforged"}`))
	for _, args := range [][]string{{"explain", "pvc/data"}, {"explain", "pvc/data", "-o", "json"}, {"status", "--driver", w.driver}, {"move", "pvc/data", "--dry-run"}} {
		out, _ := w.command(args...) // Whether it finds trouble does not matter.
		w.contains(out, `\u001b]0;title\u0007`, `b\u009b2J`)
		equal(w, args[0]+" prints control characters", strings.ContainsAny(out, "\x1b\a\u009b") || strings.Contains(out, "\nforged"), false)
	}
}
