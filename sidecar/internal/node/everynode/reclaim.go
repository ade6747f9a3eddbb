package everynode

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/local"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// reclaim deletes this node's copy of a released PV, and then the PV. The other
// nodes do not need it: their records say what to do.
func (k *Keeper) reclaim(ctx context.Context, seen *local.Volume) error {
	// The watch may not have brought a last-minute switch to Retain.
	object, err := k.Journal.Cluster.PV(ctx, seen.Name)
	if err != nil || object == nil || !model.VolumeOf(object).Doomed() {
		return err
	}
	if err := k.deleteCopy(ctx, seen.Name); err != nil {
		k.Events.WarnOnce(seen.Subject(), names.VolumeFailedDelete, "Node %s: %v", k.Local.NodeName, err)
		return err
	}
	return volume.Remove(ctx, k.Local.API.CoreV1(), model.VolumeOf(object))
}

// orphaned decides about a copy that the mirrors show no PV for, given live reads
// of its claim and PV. It returns zero once the record is closed.
func (k *Keeper) orphaned(ctx context.Context, record journal.Entry, claim *model.Claim, pv *corev1.PersistentVolume) (time.Duration, error) {
	name := record.Name()
	switch {
	case pv != nil && !model.IsEveryNode(pv):
		// The claim lost its annotation in time to get an ordinary volume, perhaps this very one.
		if creator := model.Creator(pv); creator == "" || creator == k.Local.NodeName {
			return 0, k.Journal.KeepCopy(name)
		}
		return 0, k.deleteCopy(ctx, name)
	case pv != nil:
		return k.Poll, k.Journal.SetPolicy(name, pv.Spec.PersistentVolumeReclaimPolicy)
	case claim != nil && claim.Volume != name && !claim.EveryNode:
		return 0, k.deleteCopy(ctx, name) // It never had a PV, and is not to get one.
	case claim != nil:
		return k.Poll, nil
	case record.Deletable():
		return 0, k.deleteCopy(ctx, name)
	}
	k.Events.Normal(events.Node(k.Local.NodeName), names.VolumeKept, "The copy of %s, made for claim %s, is kept under the Retain policy.", name, record.ClaimKey())
	return 0, k.Journal.KeepCopy(name)
}

func (k *Keeper) deleteCopy(ctx context.Context, name string) error {
	if _, held := k.Journal.Get(name); !held {
		return nil
	}
	defer k.Changed()
	return k.Journal.DeleteCopy(ctx, name)
}
