package chaos

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A tally counts faults by kind. It is safe for concurrent use.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
}

func (t *tally) add(kind string, n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[string]int{}
	}
	t.counts[kind] += n
}

func (t *tally) read() map[string]int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.counts)
}

func (t *tally) sum() (sum int) {
	for _, n := range t.read() {
		sum += n
	}
	return sum
}

func (t *tally) String() string {
	var kinds []string
	for kind, n := range t.read() {
		kinds = append(kinds, fmt.Sprint(kind, " ", n))
	}
	slices.Sort(kinds)
	return fmt.Sprintf("%d faults (%s)", t.sum(), strings.Join(kinds, ", "))
}

// note adds to the diary, which is kept with the logs and shares their time format.
func (w *world) note(format string, args ...any) {
	w.diary = append(w.diary, time.Now().Format("15:04:05.000000 ")+fmt.Sprintf(format, args...)+"\n")
}

func (w *world) summarize(total *tally) {
	w.checkNoPanic()
	for kind, n := range w.struck.read() {
		total.add(kind, n)
	}
	written, clones, lostReplies := 0, 0, 0
	for _, c := range w.claims {
		if len(c.written) > 0 {
			written++
		}
		if len(c.written) > 0 && c.source != nil {
			clones++
		}
	}
	for _, n := range w.nodes {
		lostReplies += strings.Count(n.driver.Log(), "Losing the reply")
	}
	w.t.Logf("seed %d: %s and %d lost replies; %d claims, of which %d were written to, %d of them clones; %d volumes moved; %d drains passed and %d given up; converged within %.1fs",
		w.seed, &w.struck, lostReplies, len(w.claims), written, clones, w.moves, w.drains.read()["passed"], w.drains.read()["given up"], w.slowest.Seconds())
	must(w.t, os.WriteFile(filepath.Join(w.plane.logs, w.name+"-diary.log"), []byte(strings.Join(w.diary, "")), 0o600))
}

// fail ends the seed with its problems, and the story of the first few claims involved.
func (w *world) fail(when string, problems []problem) {
	var text strings.Builder
	var involved []*claim
	for _, p := range problems {
		if p.claim == nil {
			fmt.Fprintln(&text, p.text)
			continue
		}
		fmt.Fprintln(&text, p.claim, p.text)
		if len(involved) < 5 && !slices.Contains(involved, p.claim) {
			involved = append(involved, p.claim)
		}
	}
	for _, c := range involved {
		w.describe(&text, c)
	}
	w.t.Fatalf("seed %d, %s:\n%s", w.seed, when, &text)
}

func (w *world) describe(text *strings.Builder, c *claim) {
	fmt.Fprintf(text, "\n%s\n", c)
	if pvc := w.listClaims()[c.name]; pvc != nil {
		fmt.Fprintf(text, "  claim: %s, labels %v, annotations %v, finalizers %v\n", pvc.Status.Phase, pvc.Labels, pvc.Annotations, pvc.Finalizers)
	}
	if pv := w.listPVs()[c.volume]; pv != nil {
		fmt.Fprintf(text, "  PV: %s, handle %s, labels %v, finalizers %v\n", pv.Status.Phase, pv.Spec.CSI.VolumeHandle, pv.Labels, pv.Finalizers)
	}
	for _, about := range [][2]string{{w.name, c.name}, {metav1.NamespaceDefault, c.volume}, {w.name, "pod-of-" + c.mates[0].name}} {
		events, err := w.api.Events(about[0]).List(w.t.Context(), metav1.ListOptions{FieldSelector: "involvedObject.name=" + about[1]})
		if err != nil {
			fmt.Fprintf(text, "  no events for %s: %v\n", about[1], err)
			continue
		}
		for _, e := range events.Items {
			fmt.Fprintf(text, "  %s %s %s: %s\n", e.CreationTimestamp.Format(time.TimeOnly), e.InvolvedObject.Kind, e.Reason, e.Message)
		}
	}
}
