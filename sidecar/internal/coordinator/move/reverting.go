package move

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// revert gives the claims their PVs back, and only then removes what the move has made. So the pods never wait for the target.
func (r *run) revert(ctx context.Context) (v1alpha1.Phase, error) {
	if err := r.each(func(p part) error { return r.restore(ctx, p) }); err != nil {
		return "", err
	}
	r.try().Fenced = false // From here on, a PV that is gone is not ours to make again.
	if err := r.save(ctx); err != nil {
		return "", err
	}
	stopping, err := r.copier.Stop(ctx, r.job(), r.overdue(r.grace) || !r.nodesAnswer())
	if err != nil {
		return "", err
	}
	if err := r.unstage(ctx); err != nil {
		return "", err
	}
	if stopping != "" {
		return "", waitFor("%s", stopping)
	}
	if err := r.each(func(p part) error { return r.discard(ctx, p) }); err != nil {
		return "", err
	}
	return "", client.Delete(ctx, r.configMaps, r.reservationName())
}

// nodesAnswer reports whether the move's nodes can be expected to confirm that a pod has stopped.
func (r *run) nodesAnswer() bool {
	gone := func(name string) bool {
		node := r.Node(name)
		return node.notReady || node.state == placement.NoNode || node.state == placement.Silent
	}
	return !gone(r.status.To) && !slices.ContainsFunc(r.parts, func(p part) bool { return gone(p.From) })
}

func (r *run) restore(ctx context.Context, p part) error {
	if p.Original == nil {
		return nil
	}
	if r.try().Fenced {
		if err := r.unfence(ctx, p); err != nil {
			return err
		}
	}
	if !r.holds(p.pv) {
		return nil
	}
	return r.unlock(ctx, p.pv)
}

func (r *run) unfence(ctx context.Context, p part) error {
	if r.shapeOf(p) != foreign {
		if err := r.reshape(ctx, p, original); err != nil {
			return err
		}
		return r.settleClaim(ctx, p, p.From)
	}
	if p.claim == nil || p.claim.Annotations[names.Replacing] == "" {
		return nil
	}
	return r.Annotate(ctx, p.Claim, client.Fields{names.Replacing: nil})
}

// discard removes the old volume's second PV, and leaves the new volume to its node as a released one.
func (r *run) discard(ctx context.Context, p part) error {
	if err := r.removeOwnPV(ctx, p.sourceName()); err != nil || p.Target == "" {
		return err
	}
	target, err := client.Get(ctx, r.pvs, p.Target)
	if target == nil {
		return err
	}
	if !model.VolumeOf(target).Deletable && target.Annotations[names.LastCopy] == "" {
		target.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
		if err := client.UpdatePV(ctx, r.pvs, target); err != nil {
			return err
		}
	}
	if target.Status.Phase == corev1.VolumeBound { // Until this changes, a write that retains it could still land.
		return waitFor("PV %s to be released", target.Name)
	}
	return nil
}
