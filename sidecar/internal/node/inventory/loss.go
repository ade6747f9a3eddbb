package inventory

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// guardEvery is the pace at which the state directory is looked for.
const guardEvery = 2 * time.Second

const wipeRemedy = "If a preStop hook or a cleaner removes that directory, point --state-dir at one that it leaves alone"

// Durable reports whether the state directory can be counted on to outlast the pod.
func (k *Keeper) Durable() bool { return k.Disk != nil && !k.wiped.Load() }

// checkStart reports a state directory that is empty, although this node has been served before.
func (k *Keeper) checkStart() {
	if k.Disk == nil {
		return
	}
	wiped := k.Journal.Lost(k.LastReport)
	served := slices.ContainsFunc(k.Local.Volumes.List(), func(pv *state.Volume) bool {
		return pv.Route != "" && pv.Creator == k.Local.NodeName
	})
	if wiped || (k.Journal.Found.New && served) {
		k.wiped.Store(wiped)
		k.lost("The node's state was lost: its state directory was empty at the last start, so a volume that was being made may have leaked. " +
			"If the node was re-imaged, its volumes may be gone too. " + wipeRemedy)
	}
	if unreadable := k.Journal.Inventory.Unreadable(); len(unreadable) > 0 {
		k.Events.Warn(events.Node(k.Local.NodeName), names.JournalDamaged,
			"%s, the first of %d. A volume whose PV exists is remembered afresh.", unreadable[0], len(unreadable))
	}
}

// checkDisk notices a state directory that is removed under the running sidecar, and writes it again.
func (k *Keeper) checkDisk(context.Context) (time.Duration, error) {
	if k.Disk == nil || !k.run.OnDisk() || !k.Disk.Wiped() {
		return guardEvery, nil
	}
	k.wiped.Store(true)
	k.lost("The node's state was lost: its state directory was wiped while the sidecar ran, so a crash can leak a volume. " + wipeRemedy)
	if err := k.Journal.Rewrite(k.run); err != nil {
		return 0, fmt.Errorf("write the state directory again: %w", err)
	}
	k.Journal.Inventory.Wiped()
	k.queueAll()
	return guardEvery, nil
}

func (k *Keeper) lost(problem string) {
	k.loss.Store(&problem)
	k.Events.WarnOnce(events.Node(k.Local.NodeName), names.JournalLost, "%s.", problem)
	k.Changed()
}
