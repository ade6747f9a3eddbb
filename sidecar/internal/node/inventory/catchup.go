package inventory

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// catchUp finds the volumes that a move gave to their claims while the node was away. If it has come back
// under another name, their PVs are not routed to it, and it would take the only current data for an older copy.
// catchUp reports whether it met any volume that a move may give to its claim.
func (k *Keeper) catchUp(ctx context.Context) (undecided bool, errs error) {
	for _, h := range k.withoutPV() {
		if h.Superseded && !h.LeftBehind {
			undecided = true
			errs = errors.Join(errs, k.rememberHeir(ctx, h))
		}
	}
	return undecided, errs
}

// rememberHeir remembers the claim's PV, if that names the very volume which the node knows only by a move's own PV.
func (k *Keeper) rememberHeir(ctx context.Context, h journal.History) error {
	standIn, err := k.Journal.Inventory.Recall(h.Name)
	if err != nil {
		return nil // Only its ID is left, and that proves nothing.
	}
	defer k.Local.Locks.Lock(h.Lineage)()
	heir, err := k.Local.Live.PV(ctx, h.Lineage)
	if heir == nil || model.VolumeOf(heir).BeingReplaced() || !sameVolume(heir, standIn.PV) {
		return err
	}
	k.summary.Kick()
	return k.Journal.Inventory.Remember(standIn.Node, heir)
}

// sameVolume goes by more than the ID, which some drivers derive from the name.
func sameVolume(a, b *corev1.PersistentVolume) bool {
	if a.Spec.CSI == nil || a.Spec.CSI.VolumeHandle != b.Spec.CSI.VolumeHandle {
		return false
	}
	identity := a.Spec.CSI.VolumeAttributes[names.ProvisionerIdentity]
	return identity != "" && identity == b.Spec.CSI.VolumeAttributes[names.ProvisionerIdentity]
}
