package move

import (
	"cmp"
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/transfer"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// copyRest makes the last pass, checks the target once more, and gets all ready for the commit.
func (r *run) copyRest(ctx context.Context) (v1alpha1.Phase, error) {
	if err := r.clearSources(ctx); err != nil {
		return "", err
	}
	if _, err := r.copy(ctx, transfer.Last); errors.As(err, new(waiting)) {
		return "", cmp.Or(r.checkOverrun(), err)
	} else if err != nil {
		return "", err
	}
	if err := r.checkNode(r.status.To); err != nil {
		return "", err
	}
	if err := r.checkPlacement(ctx); err != nil {
		return "", err
	}
	var next []*corev1.PersistentVolume
	for _, p := range r.parts {
		target, err := r.protect(ctx, p)
		if err != nil {
			return "", err
		}
		next = append(next, r.nextPV(p, target))
	}
	for i, p := range r.parts {
		p.Next = next[i]
	}
	r.status.LastPass = &metav1.Duration{Duration: r.lastPassSoFar().Round(downtimeStep)}
	r.try().Outcome = v1alpha1.Done
	return v1alpha1.Switching, nil
}

// protect retains the new volume, which is about to be the only current copy, and returns its own PV.
func (r *run) protect(ctx context.Context, p part) (*corev1.PersistentVolume, error) {
	target, err := client.Get(ctx, r.pvs, p.Target)
	if err != nil {
		return nil, err
	}
	if target == nil || target.Status.Phase != corev1.VolumeBound || target.DeletionTimestamp != nil {
		return nil, undo(v1alpha1.Failed, "the new volume's PV %s, or its claim, was deleted", p.Target)
	}
	if !model.VolumeOf(target).Deletable {
		return target, nil
	}
	target.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	return target, client.UpdatePV(ctx, r.pvs, target)
}

// nextPV returns the claim's new PV: the new volume as the driver has described it, with all that was the owner's in the old PV.
func (r *run) nextPV(p part, target *corev1.PersistentVolume) *corev1.PersistentVolume {
	next := &corev1.PersistentVolume{Spec: *target.Spec.DeepCopy(), ObjectMeta: metav1.ObjectMeta{
		Name:        model.VolumeOf(target).StandsFor(),
		Labels:      map[string]string{names.RouteLabel: names.Route(r.status.To)},
		Annotations: withOwn(target.Annotations, map[string]string{names.MovedBy: r.try().Name}, names.MovedBy, names.StandsFor, names.CopiedAt),
	}}
	next.Spec.ClaimRef = p.Claim
	switch {
	case p.Original != nil:
		next.Name = p.Original.Name
		next.Annotations[names.Replaces] = string(p.Original.UID)
		copyEdits(next, p.Original)
	case !p.Retain:
		next.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
	}
	return next
}
