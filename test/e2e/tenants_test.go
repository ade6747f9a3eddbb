package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

func TestForgedGangCostsLittleAndHoldsUpNobody(t *testing.T) {
	w := newWorld(t, "--coordinator=false") // At first there is nobody to correct it.
	w.class()
	a := w.node("a", "10Gi")
	routed := func(c *pvc) { c.Labels = map[string]string{routeLabel: a.name} }
	absent := make([]string, 5000)
	for i := range absent {
		absent[i] = fmt.Sprint("absent", i)
	}
	start := time.Now()
	for i := range 5 {
		w.claim(fmt.Sprint("forged", i), "1Gi", on(a), routed, note(ours+"gang", strings.Join(absent, ",")))
	}
	w.eventually("the node to look for the gang", func() bool { return a.requestsAbout("absent") > 0 })
	w.bind("honest", a, routed)
	if reads, budget := a.requestsAbout("absent"), 17+2*int(time.Since(start).Seconds()+1); reads > budget {
		w.Errorf("the gang cost %d reads, over the budget of %d", reads, budget)
	}

	w.startCoordinator()
	w.awaitBoundOn("forged0", a)
}

func TestClaimsThatWaitForMissingSourcesCostFewRequests(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	start := time.Now()
	for i := range 10 {
		w.claim(fmt.Sprint("clone", i), "1Gi", on(a), cloneOf(fmt.Sprint("absent", i)))
		w.claim(fmt.Sprint("restore", i), "1Gi", on(a), restoreOf("missing"))
	}
	w.claim("nameless", "1Gi", on(a), restoreOf("../.."))
	w.awaitEvent("clone9", "WaitingForSource", "not found")
	w.awaitEvent("restore9", "WaitingForSource", "not found")
	w.bind("honest", a)
	equal(w, "reads of the missing claims", a.requestsAbout("persistentvolumeclaims/absent"), 0)
	if reads, budget := a.requestsAbout("volumesnapshots/missing"), 10+int(time.Since(start).Seconds()); reads > budget {
		w.Errorf("the snapshot was read %d times, over the budget of %d", reads, budget)
	}
}
