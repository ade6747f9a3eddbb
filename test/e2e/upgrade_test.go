package e2e

import (
	"errors"
	"fmt"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// lastRelease is the commit that this one must run beside, and roll back to.
const lastRelease = "7dd235e"

func (w *world) buildLastRelease() string {
	released, err := cluster.BuildRelease(w.ctx, lastRelease)
	if errors.Is(err, cluster.ErrNoCommit) {
		w.Skip(err)
	}
	w.check(err)
	return released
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
