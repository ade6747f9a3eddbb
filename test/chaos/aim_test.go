package chaos

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A create takes milliseconds, so a kill at a random time would seldom meet one.
// These faults send a claim to the node, and fire on the requests that it causes.

var pvCreates = cluster.Writes("persistentvolumes", http.MethodPost)

// A trap kills a process at most once, and never after it has been cleared.
type trap struct {
	victim *cluster.Process
	struck func()

	mu              sync.Mutex
	sprung, cleared bool
}

func (t *trap) spring() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.sprung && !t.cleared {
		t.sprung = true
		t.victim.Kill()
		t.struck()
	}
}

func (t *trap) clear() (sprung bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cleared = true
	return t.sprung
}

// set baits a trap that handler springs, and returns the cure.
func (w *world) set(t *trap, n *node, match cluster.Matcher, handler cluster.Handler) func() {
	remove := n.proxy.Intercept(match, handler)
	bait := w.bait(n)
	return func() {
		remove()
		sprung := t.clear()
		w.maybeWithdraw(bait)
		if sprung {
			must(w.t, t.victim.Restart())
		}
	}
}

func killBeforePV(w *world, n *node, struck func()) func() {
	t := &trap{victim: n.sidecar.Process, struck: struck}
	return w.set(t, n, pvCreates, func(rw http.ResponseWriter, _ *http.Request, _ http.Handler) {
		t.spring()
		rw.WriteHeader(http.StatusBadGateway)
	})
}

func killAfterPV(w *world, n *node, struck func()) func() {
	t := &trap{victim: n.sidecar.Process, struck: struck}
	return w.set(t, n, pvCreates, func(rw http.ResponseWriter, r *http.Request, forward http.Handler) {
		forward.ServeHTTP(httptest.NewRecorder(), r)
		t.spring()
		rw.WriteHeader(http.StatusBadGateway)
	})
}

func killSidecarInCreate(w *world, n *node, struck func()) func() {
	return w.killInCreate(&trap{victim: n.sidecar.Process, struck: struck}, n)
}

func killDriverInCreate(w *world, n *node, struck func()) func() {
	return w.killInCreate(&trap{victim: n.driver.Process, struck: struck}, n)
}

// killInCreate fires just after the live read of the bait, the last request before CreateVolume.
func (w *world) killInCreate(t *trap, n *node) func() {
	path, delay := "/persistentvolumeclaims/"+w.nextClaimName(), time.Duration(w.faultDice.Int64N(int64(8*time.Millisecond)))
	readsBait := func(r *http.Request) bool { return r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, path) }
	return w.set(t, n, readsBait, func(rw http.ResponseWriter, r *http.Request, forward http.Handler) {
		forward.ServeHTTP(rw, r)
		time.AfterFunc(delay, t.spring)
	})
}

// bait adds a claim that has selected n already.
func (w *world) bait(n *node) *claim {
	c := &claim{class: pick(w.faultDice, []class{immediateClass, immediateClass, lateClass, retainClass}), selected: n.name}
	w.add(c)
	return c
}

// maybeWithdraw deletes a bait before its node has recovered, which leaves
// nothing in the API to say that a volume was begun.
func (w *world) maybeWithdraw(bait *claim) {
	i := slices.IndexFunc(w.workloads, func(l workload) bool { return l.claims[0] == bait })
	if w.faultDice.IntN(3) > 0 && i >= 0 {
		w.remove(i)
	}
}
