package client

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Live goes to the API server for every answer, since a cache cannot prove that something is absent.
type Live struct{ API typedcorev1.CoreV1Interface }

// PVC returns the claim that ref names, or nil if there is none. If ref has a UID, it must match.
func (l Live) PVC(ctx context.Context, ref *corev1.ObjectReference) (*corev1.PersistentVolumeClaim, error) {
	pvc, err := l.API.PersistentVolumeClaims(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	if err != nil || (ref.UID != "" && ref.UID != pvc.UID) {
		return nil, Failure(err, "read claim "+ref.Namespace+"/"+ref.Name)
	}
	return pvc, nil
}

// Claim is PVC, trimmed.
func (l Live) Claim(ctx context.Context, ref *corev1.ObjectReference) (*model.Claim, error) {
	pvc, err := l.PVC(ctx, ref)
	if pvc == nil {
		return nil, err
	}
	return model.ClaimOf(pvc), nil
}

// PV returns a PV, or nil if there is none.
func (l Live) PV(ctx context.Context, name string) (*corev1.PersistentVolume, error) {
	pv, err := l.API.PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, Failure(err, "read PV "+name)
	}
	return pv, nil
}

// CreatePV writes a new PV.
func (l Live) CreatePV(ctx context.Context, pv *corev1.PersistentVolume) (*corev1.PersistentVolume, error) {
	return l.API.PersistentVolumes().Create(ctx, pv, metav1.CreateOptions{})
}

// Secret returns the values of a secret, or nil for a nil ref.
func (l Live) Secret(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error) {
	if ref == nil {
		return nil, nil
	}
	secret, err := l.API.Secrets(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("read secret %s/%s: %w", ref.Namespace, ref.Name, err)
	}
	values := make(map[string]string, len(secret.Data))
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, nil
}

// EditStatus edits a claim's status, and again after a conflict: what the driver
// has just said would be lost if the caller started over.
func (l Live) EditStatus(ctx context.Context, ref *corev1.ObjectReference, edit func(*corev1.PersistentVolumeClaim)) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		before, err := l.PVC(ctx, ref)
		if err != nil {
			return err
		}
		if before == nil {
			return fmt.Errorf("claim %s/%s is gone", ref.Namespace, ref.Name)
		}
		after := before.DeepCopy()
		edit(after)
		if equality.Semantic.DeepEqual(before, after) {
			return nil
		}
		before.ResourceVersion = "" // So that the patch carries it.
		patch, err := strategicpatch.CreateTwoWayMergePatch(Patch(before), Patch(after), after)
		if err == nil {
			_, err = l.API.PersistentVolumeClaims(ref.Namespace).Patch(ctx, ref.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
		}
		if err != nil {
			return fmt.Errorf("update the status of claim %s/%s: %w", ref.Namespace, ref.Name, err)
		}
		return nil
	})
}

// EditPV applies a merge patch to a PV's spec, unless the PV has been replaced.
func (l Live) EditPV(ctx context.Context, pv *corev1.PersistentVolume, spec Fields) error {
	patch := Patch(Fields{"metadata": Fields{"uid": pv.UID}, "spec": spec})
	if _, err := l.API.PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
		return fmt.Errorf("update PV %s: %w", pv.Name, err)
	}
	return nil
}

// SetFinalizer adds or removes our finalizer and no other, unless the PV has
// changed since it was seen.
func (l Live) SetFinalizer(ctx context.Context, seen *model.Volume, present bool) error {
	return Failure(l.patchFinalizer(ctx, seen, present), "set the finalizer of PV "+seen.Name)
}

func (l Live) patchFinalizer(ctx context.Context, seen *model.Volume, present bool) error {
	directive := "$deleteFromPrimitiveList/finalizers"
	if present {
		directive = "finalizers"
	}
	patch := Patch(Fields{"metadata": Fields{
		"resourceVersion": seen.ResourceVersion,
		directive:         []string{names.VolumeFinalizer},
	}})
	stored, err := l.API.PersistentVolumes().Patch(ctx, seen.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{})
	// The reply to a write that ends an object's deletion shows the object as it was before.
	if err == nil && !seen.Terminating && model.VolumeOf(stored).Finalized != present {
		return errUndone
	}
	return err
}

// RemovePV takes one step towards removing a PV whose data needs no more care:
// it deletes the PV or, once that is terminating, drops our finalizer. Call it
// again when the PV changes. It does nothing to a PV that changed since it was seen.
func (l Live) RemovePV(ctx context.Context, seen *model.Volume) (landed bool, err error) {
	if seen.Terminating {
		err = l.patchFinalizer(ctx, seen, false)
	} else {
		err = l.API.PersistentVolumes().Delete(ctx, seen.Name, Unchanged(seen.UID, seen.ResourceVersion))
	}
	return err == nil, Failure(err, "delete PV "+seen.Name)
}

// Annotate sets or removes annotations of a claim, unless it is gone or has been replaced.
func (l Live) Annotate(ctx context.Context, ref *corev1.ObjectReference, annotations Fields) error {
	patch := Patch(Fields{"metadata": Fields{"uid": ref.UID, "annotations": annotations}})
	_, err := l.API.PersistentVolumeClaims(ref.Namespace).Patch(ctx, ref.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return Failure(err, "annotate claim "+ref.Namespace+"/"+ref.Name)
}
