package e2e

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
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

// TestBusyClusterRollsForwardAndBack replaces one sidecar after another while pods and claims come and go.
func TestBusyClusterRollsForwardAndBack(t *testing.T) {
	w := newWorld(t, "--enable-resize", "--heartbeat-interval=3s")
	released := w.buildLastRelease()
	w.class(allowing(w.readyLabel()))
	now := inClass(w.namedClass(w.name+"-now", immediate))
	var nodes []*node
	for _, name := range []string{"a", "b", "c"} {
		n := w.bareNode(name, "100Gi")
		n.serve()
		n.register()
		n.startSidecar(released)
		n.awaitReady()
		nodes = append(nodes, n)
	}
	home := func(claim string) (*node, string) {
		volume := w.awaitBound(claim).Name
		i := slices.IndexFunc(nodes, func(n *node) bool {
			return slices.ContainsFunc(n.driver.Volumes(), func(v driver.Volume) bool { return v.Name == volume }) && w.selected(claim) == n.name
		})
		if i < 0 {
			t.Fatalf("the node of claim %s does not have its volume", claim)
		}
		return nodes[i], volume
	}

	var kept []string
	for _, program := range []string{binary, released, binary} {
		for _, n := range nodes {
			// All of this is in flight as the sidecar stops, and goes on while the releases are mixed.
			name := fmt.Sprint("round-", len(kept))
			w.claim(name, "1Gi")
			w.claim(name+"-mate", "1Gi")
			w.claim(name+"-doomed", "1Gi", now)
			w.pod(name, name+" "+name+"-mate", prefers(n))
			if len(kept) > 0 {
				w.resize(kept[len(kept)-1], "2Gi")
			}
			w.check(n.sidecar.Stop(w.ctx))
			w.deleteClaim(name + "-doomed")
			n.startSidecar(program)
			n.awaitReady()

			w.awaitScheduled(name)
			holder, volume := home(name)
			holder.write(volume, name)
			kept = append(kept, name)
		}
	}

	for _, name := range kept {
		holder, volume := home(name)
		equal(w, "the data", holder.read(volume), name)
	}
	for _, name := range kept[:len(kept)-1] {
		w.awaitSize(name, "2Gi")
	}
	awaitEqual(w, "the volumes on all nodes", func() (volumes int) {
		for _, n := range nodes {
			volumes += len(n.driver.Volumes()) + len(n.records())
		}
		return volumes
	}, 2*len(kept))
}
