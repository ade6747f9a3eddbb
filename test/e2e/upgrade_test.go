package e2e

import (
	"errors"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// lastRelease is the commit that this one upgrades from.
const lastRelease = "bbf4b86"

func (w *world) buildLastRelease(program string) string {
	released, err := cluster.BuildRelease(w.ctx, lastRelease, program)
	if errors.Is(err, cluster.ErrNoCommit) {
		w.Skip(err)
	}
	w.check(err)
	return released
}

// TestBusyClusterIsUpgraded replaces one sidecar after another while pods and claims come and go.
func TestBusyClusterIsUpgraded(t *testing.T) {
	w := newWorld(t, "--enable-resize", "--heartbeat-interval=3s")
	released := w.buildLastRelease(cluster.SidecarPackage)
	w.class(allowing(w.readyLabel()), allowsEveryNode)
	var nodes []*node
	for _, name := range []string{"a", "b", "c"} {
		n := w.bareNode(name, "100Gi", stableIDs)
		n.serve()
		n.register()
		n.startSidecar(released)
		n.awaitReady()
		nodes = append(nodes, n)
	}
	w.claim("cache", "1Gi", everyNode, on(nodes[0]))
	copied := w.awaitBound("cache").Name

	volumes := map[*node]string{}
	for _, n := range nodes {
		n.awaitRemembered(copied)
		volumes[n] = w.filled(n.name, n, "ledger")
	}
	for _, n := range nodes {
		// All of this is in flight as the sidecar is replaced.
		n.crashMidCreate(n.name + "-doomed")
		w.deleteClaim(n.name + "-doomed")
		w.resize(n.name, "2Gi")
		w.claim(n.name+"-new", "1Gi")
		w.pod(n.name, n.name+" "+n.name+"-new")
		n.startSidecar(binary)
		n.awaitReady()
		w.awaitPodOn(n.name, n)
	}

	for _, n := range nodes {
		w.awaitSize(n.name, "2Gi")
		n.awaitVolumes(3)
		n.awaitRemembered(volumes[n], copied)
		equal(w, "the data", n.read(volumes[n]), "ledger")
		for _, reason := range []string{"JournalRecordUnreadable", "JournalLost"} {
			equal(w, reason+" events", len(w.events(n.name, reason)), 0)
		}
	}
	w.deleteClaim("cache")
	for _, n := range nodes {
		n.awaitVolumes(2)
	}
}

func TestMoveOfTheLastReleaseEndsInEveryPhase(t *testing.T) {
	t.Parallel()
	for phase, next := range map[string]string{
		"Preparing": "Copying", "Copying": "Evicting", "Evicting": "Fencing", "Fencing": "Syncing", "Syncing": "Switching", "Switching": "Retiring",
		"Retiring": "", "Reverting": "",
	} {
		t.Run(phase, func(t *testing.T) {
			w := newMoveWorld(t)
			w.class(movable)
			released, mover := w.buildLastRelease(cluster.SidecarPackage), w.buildLastRelease(cluster.MoverPackage)
			w.check(w.leader.Stop(w.ctx))
			w.leader, w.proxy = w.startCoordinatorOf(released, moverArgs...)
			a, b := w.bareNode("a", "10Gi"), w.bareNode("b", "10Gi")
			for _, n := range []*node{a, b} {
				n.serve()
				n.register()
				n.startSidecar(released)
				w.eventually("a heartbeat with free space", func() bool { return strings.Contains(n.report(), `"free"`) })
				n.kubelet = must(w.control.StartKubelet(w.ctx, cluster.KubeletOptions{
					Node: n.name, Mover: mover, Volumes: func() ([]driver.Volume, error) { return n.driver.Volumes(), nil }, Workload: w.write,
				}))(w.world)
			}
			w.application("db", a, "data")

			record := cluster.Writes("configmaps", http.MethodPut)
			awaitStop, _ := w.stopWrite(record, `"phase":"`+next+`"`)
			if phase == "Retiring" {
				awaitStop, _ = w.stopWrite(cluster.Writes("persistentvolumes", http.MethodPut), "/retired")
			}
			w.ask("data", b.name)
			home := b
			if phase == "Reverting" {
				awaitStop, _ = w.stopWrite(record, `"phase":"Switching"`)
				awaitStop()
				awaitStop, _ = w.stopWrite(cluster.Writes("persistentvolumes"), "")
				w.withdraw("data")
				home = a
			}
			awaitStop()
			w.check(w.leader.Stop(w.ctx))
			for _, n := range []*node{a, b} {
				n.kubelet.Stop()
				n.sidecar.Kill()
				n.startSidecar(binary)
				w.startKubelet(n)
			}
			w.leader, w.proxy = w.startCoordinator(moverArgs...)

			left := map[*node]int{a: 0, b: 0}
			left[home] = 1
			w.awaitTidy(left)
			w.awaitWriting("data", home)
			equal(w.world, "the policy", w.awaitBound("data").Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
		})
	}
}

func TestAdoptionOfTheLastReleaseIsFinished(t *testing.T) {
	w := newWorld(t)
	w.class()
	released := w.buildLastRelease(cluster.SidecarPackage)
	w.node("other", "10Gi")
	old := w.node("old", "10Gi", follower)
	volume := w.filled("data", old, "ledger")
	old.awaitRemembered(volume)
	renamed := old.renamedTo("new", true)

	// By then its record is all that is left of the PV.
	w.adoptAndKill(released, renamed, cluster.Writes("persistentvolumes", http.MethodPost), false)
	equal(w, "the PV is gone", w.getPV(volume) == nil, true)
	w.adopt(renamed, "--yes")
	adopted := w.awaitBound("data")
	equal(w, "the affinity", adopted.Spec.NodeAffinity, affinityTo(renamed))
	equal(w, "the reclaim policy", adopted.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
	equal(w, "the data", renamed.read(volume), "ledger")
}
