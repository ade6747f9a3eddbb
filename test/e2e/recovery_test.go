package e2e

import (
	"maps"
	"slices"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// A mishap sets up on two nodes, of which the first coordinates. It returns the
// failure, and the wait for recovery from it.
type mishap func(w *world, leader, other *node) (strike, recovered func())

func died(victim *node, w *world) (strike, recovered func()) {
	return func() {
			victim.powerOff()
			w.claim("data", "1Gi", on(victim))
		}, func() {
			w.awaitReleased("data")
			victim.awaitLabel(w.readyLabel(), false)
		}
}

func podGoesElsewhere(w *world, wrong, right *node, claims string) (strike, recovered func()) {
	return func() { w.pod("db", claims, prefers(wrong)) }, func() { w.awaitPodOn("db", right) }
}

// Sidecars die within moments of a renewal, which is the worst time for it.
var mishaps = map[string]mishap{
	"DriverExits": func(w *world, _, n *node) (_, _ func()) {
		return n.driver.Stop, func() { n.awaitLabel(w.readyLabel(), false) }
	},
	"DriverHangs": func(w *world, _, n *node) (_, _ func()) {
		return func() { n.driver.Inject("Probe", driver.Fault{UntilDeadline: true}) }, func() { n.awaitLabel(w.readyLabel(), false) }
	},
	"CrashMidCreate": func(w *world, _, n *node) (_, _ func()) {
		n.crashMidCreate("data")
		w.deleteClaim("data")
		return n.restartSidecar, func() { n.awaitVolumes(0) }
	},
	"NodeDeleted": func(w *world, _, n *node) (_, _ func()) {
		n.powerOff()
		w.claim("data", "1Gi", on(n))
		return n.remove, func() { w.awaitReleased("data") }
	},
	"SidecarDies":             func(w *world, _, n *node) (_, _ func()) { return died(n, w) },
	"CoordinatorsSidecarDies": func(w *world, n, _ *node) (_, _ func()) { return died(n, w) },
	"CoordinatorFrozen": func(w *world, leader, other *node) (_, _ func()) {
		return func() { w.check(leader.sidecar.Freeze()) }, func() { w.bind("data", other) }
	},
	"CoordinatorStarved": func(w *world, leader, other *node) (_, _ func()) {
		return func() { w.starve(leader.sidecar.Process) }, func() { w.bind("data", other) }
	},
	"CoordinatorBlind": func(w *world, leader, other *node) (_, _ func()) {
		return func() { w.Cleanup(leader.proxy.HoldWatches("persistentvolumeclaims")) }, func() { w.bind("data", other) }
	},
	"CleanHandover": func(w *world, leader, other *node) (_, _ func()) {
		return func() { w.check(leader.sidecar.Signal(syscall.SIGTERM)) }, func() {
			w.eventually("a successor", func() bool { return w.coordinator() == "node/"+other.name })
			w.bind("data", other)
		}
	},
	"UncleanHandover": func(w *world, leader, other *node) (_, _ func()) {
		renewals := len(leader.writes("leases"))
		w.eventually("a renewal", func() bool { return len(leader.writes("leases")) > renewals })
		return leader.sidecar.Kill, func() { w.bind("data", other) }
	},
	"ClaimsDoNotFitTogether": func(w *world, large, small *node) (_, _ func()) {
		w.claim("data", "8Gi")
		w.claim("logs", "8Gi")
		return podGoesElsewhere(w, small, large, "data logs")
	},
	"NodeRefuses": func(w *world, honest, liar *node) (_, _ func()) {
		liar.driver.Inject("CreateVolume", driver.Fault{Code: codes.ResourceExhausted})
		w.claim("data", "1Gi")
		return podGoesElsewhere(w, liar, honest, "data")
	},
	"CloneOnWrongNode": func(w *world, source, other *node) (_, _ func()) {
		w.bind("origin", source)
		w.claim("data", "1Gi", cloneOf("origin"))
		return podGoesElsewhere(w, other, source, "data")
	},
}

// BenchmarkRecovery times recovery from each mishap, with the default timers.
func BenchmarkRecovery(b *testing.B) {
	for _, name := range slices.Sorted(maps.Keys(mishaps)) {
		b.Run(name, func(b *testing.B) {
			for range b.N {
				b.StopTimer()
				w := worldFor(b)
				w.class()
				w.trackCapacity()
				leader := w.node("a", "30Gi")
				w.awaitMetric(leader.sidecar, metric+"coordinator", 1)
				other := w.node("b", "10Gi")
				other.awaitCapacity("10Gi")
				other.awaitLabel(w.readyLabel(), true)
				w.awaitMetric(other.sidecar, metric+"standby", 1)
				strike, recovered := mishaps[name](w, leader, other)
				b.StartTimer()
				strike()
				recovered()
			}
			b.ReportMetric(b.Elapsed().Seconds()/float64(b.N), "s/op")
			b.ReportMetric(0, "ns/op")
		})
	}
}
