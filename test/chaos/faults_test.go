package chaos

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A part is what a fault occupies on a node. Each suffers one fault at a time.
type part int

const (
	sidecarPart part = iota
	driverPart
	linkPart
	moverPart
	wholeNode
)

// A fault does harm, calls struck if and when that takes effect, and returns its cure.
type fault struct {
	name          string
	part          part
	inflict       func(w *world, n *node, struck func()) (cure func())
	onCoordinator bool
}

// A wound is a fault that has yet to be cured.
type wound struct {
	fault
	node  *node
	until int
	cure  func()
}

func allFaults() []fault {
	return []fault{
		{name: "kill sidecar", part: sidecarPart, inflict: killSidecar},
		{name: "terminate sidecar", part: sidecarPart, inflict: terminateSidecar},
		{name: "freeze sidecar", part: sidecarPart, inflict: freezeSidecar},
		{name: "kill sidecar in create", part: sidecarPart, inflict: killSidecarInCreate},
		{name: "kill sidecar before PV", part: sidecarPart, inflict: killBeforePV},
		{name: "kill sidecar before PV", part: sidecarPart, inflict: killBeforePV}, // Twice, as leaks start here.
		{name: "kill sidecar after PV", part: sidecarPart, inflict: killAfterPV},
		{name: "kill driver", part: driverPart, inflict: killDriver},
		{name: "kill driver in create", part: driverPart, inflict: killDriverInCreate},
		{name: "freeze driver", part: driverPart, inflict: freezeDriver},
		{name: "fail creates", part: driverPart, inflict: failCreates},
		{name: "cut API", part: linkPart, inflict: cutAPI},
		{name: "late PV write", part: linkPart, inflict: delayPVs},
		{name: "late PV write", part: linkPart, inflict: delayPVs},
		{name: "kill coordinator", part: sidecarPart, inflict: killSidecar, onCoordinator: true},
		{name: "freeze coordinator", part: sidecarPart, inflict: freezeSidecar, onCoordinator: true},
		{name: "cut coordinator", part: linkPart, inflict: cutAPI, onCoordinator: true},
		{name: "kill movers", part: moverPart, inflict: killMovers},
		{name: "rename node", part: wholeNode, inflict: renameNode},
		{name: "restart API server", part: wholeNode, inflict: restartAPIServer},
	}
}

// strike inflicts the next fault from a shuffled deck, so that a short run has every kind.
func (w *world) strike() {
	if len(w.deck) == 0 {
		w.deck = allFaults()
		w.faultDice.Shuffle(len(w.deck), func(i, j int) { w.deck[i], w.deck[j] = w.deck[j], w.deck[i] })
	}
	f, n := w.deck[0], pick(w.faultDice, w.nodes)
	if w.lost == nil && w.struck.sum() >= *faults*2/3 {
		f = fault{name: "lose node", part: wholeNode, inflict: loseNode} // By now it has something to lose.
	} else {
		w.deck = w.deck[1:]
	}
	if f.onCoordinator {
		var err error
		if n, err = w.coordinator(); err != nil {
			return
		}
	}
	w.heal(func(d wound) bool { return d.node == n && (d.part == f.part || f.part == wholeNode) })
	w.note("%s on %s", f.name, n.name)
	until := w.now + w.woundTicks()
	cure := f.inflict(w, n, func() { w.struck.add(f.name, 1) })
	w.wounds = append(w.wounds, wound{fault: f, node: n, until: until, cure: cure})
}

// woundTicks is mostly brief, and sometimes enough for a node's claims to be taken from it.
func (w *world) woundTicks() int {
	if w.faultDice.IntN(4) == 0 {
		return 14 + w.faultDice.IntN(12)
	}
	return 2 + w.faultDice.IntN(4)
}

func (w *world) heal(due func(wound) bool) {
	w.wounds = slices.DeleteFunc(w.wounds, func(d wound) bool {
		if !due(d) {
			return false
		}
		w.note("healed: %s on %s", d.name, d.node.name)
		d.cure()
		return true
	})
}

func (w *world) kill(p *cluster.Process, struck func()) func() {
	p.Kill()
	struck()
	return func() { must(w.t, p.Restart()) }
}

func (w *world) freeze(p *cluster.Process, struck func()) func() {
	must(w.t, p.Freeze())
	struck()
	return func() { must(w.t, p.Thaw()) }
}

func killSidecar(w *world, n *node, struck func()) func() { return w.kill(n.sidecar.Process, struck) }
func killDriver(w *world, n *node, struck func()) func()  { return w.kill(n.driver.Process, struck) }

func freezeSidecar(w *world, n *node, struck func()) func() {
	return w.freeze(n.sidecar.Process, struck)
}

func freezeDriver(w *world, n *node, struck func()) func() {
	w.bait(n)
	return w.freeze(n.driver.Process, struck)
}

func killMovers(w *world, _ *node, struck func()) func() {
	for _, n := range w.nodes {
		for _, mover := range n.kubelet.Movers() {
			mover.Kill()
			struck()
		}
	}
	return func() {}
}

func failCreates(w *world, n *node, struck func()) func() {
	must(w.t, os.WriteFile(w.sickFile(n), nil, 0o600))
	w.bait(n)
	struck()
	return func() { must(w.t, os.Remove(w.sickFile(n))) }
}

func terminateSidecar(w *world, n *node, struck func()) func() {
	must(w.t, n.sidecar.Signal(syscall.SIGTERM))
	struck()
	return func() { must(w.t, n.sidecar.Restart()) }
}

func cutAPI(w *world, n *node, struck func()) func() {
	n.proxy.Cut()
	struck()
	return func() { w.insist("restore the proxy", func(context.Context) error { return n.proxy.Restore() }) }
}

// delayPVs has PV writes time out, and land when the wound heals.
func delayPVs(w *world, n *node, struck func()) func() {
	keep, deliver := cluster.FailNowDeliverLate()
	var hit atomic.Bool
	remove := n.proxy.Intercept(pvCreates, func(rw http.ResponseWriter, r *http.Request, forward http.Handler) {
		if !hit.Swap(true) {
			struck()
		}
		keep(rw, r, forward)
	})
	bait := w.bait(n)
	return func() {
		remove()
		w.maybeWithdraw(bait)
		deliver()
	}
}

func restartAPIServer(w *world, _ *node, struck func()) func() {
	if w.plane.mayRestart() {
		must(w.t, w.plane.RestartAPIServer(w.t.Context()))
		struck()
	}
	return func() {}
}

// loseNode takes a node and its disk away for good, and adds an empty one.
func loseNode(w *world, n *node, struck func()) func() {
	n.stop()
	w.lost, w.goneNames = n, append(w.goneNames, n.name)
	w.nodes = slices.DeleteFunc(w.nodes, func(other *node) bool { return other == n })
	w.delete(w.api.Nodes().Delete, n.name)
	struck()
	w.addNode("d", ample)
	return func() {}
}

// renameNode brings a node's disk and state back under another name, as the runbook has it.
// Its volumes are adopted only once the storm is over.
func renameNode(w *world, n *node, struck func()) func() {
	n.stop()
	old := n.name
	n.formerLogs += n.sidecar.Log()
	n.name, n.formerNames = n.name+"r", append(n.formerNames, old)
	w.boot(n, n.driver.Config)
	w.insist("wait for "+n.name+" to say what it has", func(ctx context.Context) error {
		lease, err := w.plane.Client.CoordinationV1().Leases(w.name).Get(ctx, w.driver+"-node-"+n.name, metav1.GetOptions{})
		if err != nil || strings.Contains(lease.Annotations[domain+"/report"], `"unclaimed"`) {
			return err
		}
		for _, pv := range w.listPVs() {
			if n.displaces(pv) {
				return fmt.Errorf("it has not reported %s", pv.Name)
			}
		}
		return nil
	})
	w.goneNames = append(w.goneNames, old)
	w.delete(w.api.Nodes().Delete, old)
	struck()
	return func() {}
}
