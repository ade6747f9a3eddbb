package move

import (
	"cmp"
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// revert gives the claims their PVs back, and then removes all that the move has made.
func (r *run) revert(ctx context.Context) (model.MovePhase, error) {
	restored := each(r.parts, func(p part) error { return r.restore(ctx, p) })
	if restored == nil && r.Fenced {
		r.Fenced = false // From here on, a PV that is gone is not ours to make again.
		restored = r.save(ctx)
	}
	if err := cmp.Or(restored, r.dismiss(ctx)); err != nil {
		return "", err
	}
	return "", each(r.parts, func(p part) error { return r.discard(ctx, p) })
}

func (r *run) restore(ctx context.Context, p part) error {
	switch {
	case p.Original == nil:
		return nil
	case r.holds(p.pv):
		return r.release(ctx, p.pv)
	case p.pv != nil || !r.Fenced:
		return nil
	}
	// A fenced PV is Released, so a clean-up job may have deleted it.
	again := p.Original.DeepCopy()
	note := fenceNote{Claim: p.Claim, Policy: again.Spec.PersistentVolumeReclaimPolicy}
	again.Annotations = labels.Merge(again.Annotations, labels.Set{
		names.MovedBy: r.Name(), names.Fenced: string(client.Patch(note)), names.Replaces: string(again.UID),
	})
	again.UID, again.Spec.PersistentVolumeReclaimPolicy = "", corev1.PersistentVolumeReclaimRetain
	return cmp.Or(create(ctx, r.pvs, again), waitFor("claim %s to be bound", p.Claim.Name))
}

// discard removes the source's second PV, and leaves the target to its node as a released volume.
func (r *run) discard(ctx context.Context, p part) error {
	source, err := get(ctx, r.pvs, p.sourceName())
	if source != nil {
		err = r.removePV(ctx, source)
	}
	if err != nil || p.Target == "" {
		return err
	}
	target, err := get(ctx, r.pvs, p.Target)
	if target == nil {
		return err
	}
	if !model.VolumeOf(target).Deletable {
		target.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
		if err := r.update(ctx, target); err != nil {
			return err
		}
	}
	if target.Status.Phase == corev1.VolumeBound { // Until this changes, a write that retains it could still land.
		return waitFor("PV %s to be released", target.Name)
	}
	return nil
}

// sweep tidies a PV that is marked by a move which has no record. A write was late, or the record was removed by force.
func (m *machine) sweep(ctx context.Context, name string) error {
	pv, err := get(ctx, m.pvs, name)
	if pv == nil || pv.Annotations[names.MovedBy] == "" {
		return err
	}
	if record, err := get(ctx, m.records, pv.Annotations[names.MovedBy]); record != nil || err != nil {
		return err
	}
	if v := model.VolumeOf(pv); v.StandsFor() != "" && !v.Deletable {
		return m.removePV(ctx, pv)
	}
	return m.release(ctx, pv)
}
