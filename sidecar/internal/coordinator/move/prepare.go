package move

import (
	"cmp"
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// prepare marks the PVs as this move's, and gets each a claim in our namespace for its source and one for its target.
func (r *run) prepare(ctx context.Context) (model.MovePhase, error) {
	for _, p := range r.parts {
		if err := r.lock(ctx, p); err != nil {
			return "", err
		}
	}
	if err := each(r.parts, func(p part) error { return r.stage(ctx, p) }); err != nil {
		return "", err
	}
	key, err := mover.NewKey()
	if err != nil {
		return "", err
	}
	return model.MoveCopying, create(ctx, r.secrets, &corev1.Secret{ObjectMeta: r.owned(r.Name()), Immutable: new(true), Data: key})
}

// each takes every part as far as it can go. It returns the first error, or else the first wait.
func each(parts []part, step func(part) error) (wait error) {
	for _, p := range parts {
		if err := step(p); errors.As(err, new(waiting)) {
			wait = cmp.Or(wait, err)
		} else if err != nil {
			return err
		}
	}
	return wait
}

// lock keeps two moves from one volume, even under two coordinators.
func (r *run) lock(ctx context.Context, p part) error {
	switch {
	case p.Original == nil || r.holds(p.pv):
		return nil
	case p.pv.Annotations[names.MovedBy] != "":
		return undo(model.MoveQueued, "PV %s is part of move %s", p.pv.Name, p.pv.Annotations[names.MovedBy])
	}
	metav1.SetMetaDataAnnotation(&p.pv.ObjectMeta, names.MovedBy, r.Name())
	return r.update(ctx, p.pv)
}

func (r *run) stage(ctx context.Context, p part) error {
	source, err := r.stageSource(ctx, p)
	if err != nil {
		return err
	}
	like := cmp.Or(p.Original, source)
	claim := r.stagingClaim(p.targetName(), p, like.Spec.Capacity, like.Spec.VolumeAttributesClassName)
	target, err := r.staged(ctx, askFor(claim, p, r.To, false))
	// A node keeps a claim that its driver refuses outright, and the move would hold up others for good.
	if errors.As(err, new(waiting)) && r.timers.Left(timer{r.Name(), claim.Name}, 2*startGraces*r.Grace) <= 0 {
		return undo(model.MoveFailed, "node %s made no volume; see the events of claim %s", r.To, cache.Key(r.Namespace, claim.Name))
	} else if err != nil {
		return err
	}
	if target.Spec.NodeAffinity == nil || equality.Semantic.DeepEqual(target.Spec.NodeAffinity, source.Spec.NodeAffinity) {
		return undo(model.MoveFailed, "the driver does not confine the new volume to node %s", r.To)
	}
	p.Target = target.Name
	return nil
}

// stageSource returns the PV through which movers read the data.
func (r *run) stageSource(ctx context.Context, p part) (*corev1.PersistentVolume, error) {
	if p.Original == nil {
		claim := r.stagingClaim(p.sourceName(), p, p.claim.Spec.Resources.Requests, p.claim.Spec.VolumeAttributesClassName)
		return r.staged(ctx, askFor(claim, p, p.From, true))
	}
	source, err := get(ctx, r.pvs, p.sourceName())
	if source == nil && err == nil {
		err = create(ctx, r.pvs, r.sourcePV(p))
	}
	if err != nil {
		return nil, err
	}
	if source != nil && source.Status.Phase == corev1.VolumeReleased {
		return nil, undo(model.MoveFailed, "claim %s was deleted", cache.Key(r.Namespace, p.sourceName()))
	}
	claim := r.stagingClaim(p.sourceName(), p, p.Original.Spec.Capacity, nil)
	claim.Spec.VolumeName = p.sourceName()
	return r.staged(ctx, claim)
}

// staged creates a staging claim, and returns its PV once it is bound.
func (r *run) staged(ctx context.Context, want *corev1.PersistentVolumeClaim) (*corev1.PersistentVolume, error) {
	claim, err := get(ctx, r.staging, want.Name)
	node, what := want.Annotations[names.SelectedNode], "claim "+cache.Key(r.Namespace, want.Name)
	switch {
	case err != nil:
		return nil, err
	case claim == nil:
		return nil, cmp.Or(create(ctx, r.staging, want), waitFor("%s to be bound", what))
	case claim.Annotations[names.SelectedNode] != node && r.mayChooseAgain():
		return nil, undo(model.MoveQueued, "node %s could not make a volume; see the events of %s", node, what)
	case claim.Annotations[names.SelectedNode] != node:
		return nil, undo(model.MoveFailed, "node %s could not make a volume; see the events of %s", node, what)
	case claim.Status.Phase != corev1.ClaimBound:
		return nil, waitFor("%s to be bound", what)
	}
	pv, err := get(ctx, r.pvs, claim.Spec.VolumeName)
	switch {
	case pv == nil:
		return nil, cmp.Or(err, undo(model.MoveFailed, "the PV of %s was deleted", what))
	case model.VolumeOf(pv).StandsFor() == "" || (node != "" && model.VolumeOf(pv).Creator != node):
		return nil, undo(model.MoveFailed, "%s was bound to PV %s, which was not made for it", what, pv.Name)
	}
	return pv, nil
}

func (r *run) mayChooseAgain() bool {
	return !slices.ContainsFunc(r.Volumes, func(v *Volume) bool { return v.Asked && v.Request != names.AnyNode })
}
