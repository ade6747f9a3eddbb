package client

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// SetFinalizer adds or removes our finalizer and no other, unless the PV has
// changed since it was seen.
func SetFinalizer(ctx context.Context, api typedcorev1.PersistentVolumesGetter, seen *model.Volume, present bool) error {
	return Failure(patchFinalizer(ctx, api, seen, present), "set the finalizer of PV "+seen.Name)
}

func patchFinalizer(ctx context.Context, api typedcorev1.PersistentVolumesGetter, seen *model.Volume, present bool) error {
	directive := "$deleteFromPrimitiveList/finalizers"
	if present {
		directive = "finalizers"
	}
	patch := Patch(Fields{"metadata": Fields{
		"resourceVersion": seen.ResourceVersion,
		directive:         []string{names.VolumeFinalizer},
	}})
	_, err := api.PersistentVolumes().Patch(ctx, seen.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{})
	return err
}

// RemovePV takes one step towards removing a PV whose data needs no more care:
// it deletes the PV or, once that is terminating, drops our finalizer. Call it
// again when the PV changes. It does nothing to a PV that changed since it was seen.
func RemovePV(ctx context.Context, api typedcorev1.PersistentVolumesGetter, seen *model.Volume) (landed bool, err error) {
	if seen.Terminating {
		err = patchFinalizer(ctx, api, seen, false)
	} else {
		err = api.PersistentVolumes().Delete(ctx, seen.Name, Unchanged(seen.UID, seen.ResourceVersion))
	}
	return err == nil, Failure(err, "delete PV "+seen.Name)
}
