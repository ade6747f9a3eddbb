package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"
)

// lastRelease is the commit that this one must run beside, and roll back to.
const lastRelease = "7dd235e"

func (w *world) buildLastRelease() string {
	dir := w.TempDir()
	if out, err := exec.CommandContext(w.ctx, "git", "-C", "../..", "archive", "--output", filepath.Join(dir, "source.tar"), lastRelease).CombinedOutput(); err != nil {
		w.Skipf("this checkout does not have commit %s: %s", lastRelease, out)
	}
	build := exec.CommandContext(w.ctx, "sh", "-c", "tar -xf source.tar && go build -o released ./cmd/csi-node-provisioner")
	build.Dir = dir
	if out, err := build.CombinedOutput(); err != nil {
		w.Fatalf("build %s: %v\n%s", lastRelease, err, out)
	}
	return filepath.Join(dir, "released")
}

// switchTo restarts a node's sidecar as another program, on the same state directory.
func (n *node) switchTo(program string) {
	n.sidecar.Kill()
	n.startSidecar(program)
	n.awaitReady()
}

func TestUpgradeAndRollbackKeepEveryRecord(t *testing.T) {
	w := newWorld(t)
	released := w.buildLastRelease()
	w.class(allowsEveryNode)
	w.node("coordinator", "10Gi", stableIDs)
	a := w.bareNode("a", "10Gi", stableIDs, follower)
	a.serve()
	a.register()
	a.startSidecar(released)
	before := w.bind("before", a)
	w.claim("cache", "1Gi", everyNode, on(a))
	copied := w.awaitBound("cache").Name

	for i, program := range []string{binary, released, binary} {
		claim := fmt.Sprint("interrupted-", i)
		a.crashMidCreate(claim)
		w.deleteClaim(claim)
		a.switchTo(program)
		a.awaitVolumes(2)
		a.awaitRemembered(before, copied)
	}
	for _, reason := range []string{"JournalRecordUnreadable", "JournalLost"} {
		equal(w, reason+" events", len(w.events(a.name, reason)), 0)
	}
	w.deleteClaim("before")
	w.deleteClaim("cache")
	a.awaitVolumes(0)
}
