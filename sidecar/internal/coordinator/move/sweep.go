package move

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// sweep tidies a PV that is marked by a try which no longer exists. A write was late, or the move was removed by force.
func (m *machine) sweep(ctx context.Context, pv *corev1.PersistentVolume) error {
	if noteOf(pv).Claim != nil {
		return records{m.configMaps, m.driver}.undoFence(ctx, pv)
	}
	spare, err := m.isSpare(ctx, model.VolumeOf(pv))
	if err != nil {
		return err
	}
	if spare {
		return client.DeletePV(ctx, m.pvs, pv)
	}
	return m.unlock(ctx, pv)
}

// isSpare reports whether a PV is a move's own, and no data depends on it. Deleting such a PV leaves its volume alone.
func (m *machine) isSpare(ctx context.Context, pv *model.Volume) (bool, error) {
	if pv.StandsFor() == "" || pv.Deletable {
		return false, nil
	}
	if pv.StandsIn() && pv.ClaimUID == "" {
		return true, nil // A move takes the claim's PV away only after this one has been bound.
	}
	own, err := client.Get(ctx, m.pvs, pv.StandsFor())
	return own != nil, err // Otherwise this is all that leads to the data.
}
