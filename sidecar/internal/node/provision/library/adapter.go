package library

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v10/controller"
)

// An adapter is a Provisioner as the library wants to call it.
type adapter struct{ *Controller }

var (
	_ controller.Qualifier        = adapter{}
	_ controller.DeletionGuard    = adapter{}
	_ controller.BlockProvisioner = adapter{}
)

// SupportsBlock leaves block volumes to the driver: CSI has no capability for them.
func (adapter) SupportsBlock(context.Context) bool { return true }

func (a adapter) ShouldProvision(_ context.Context, pvc *corev1.PersistentVolumeClaim) bool {
	a.tracked.Delete(pvc.UID) // The library forgets what is dropped here.
	return !a.draining.Load() && a.Provisioner.ShouldProvision(pvc)
}

func (a adapter) ShouldDelete(_ context.Context, pv *corev1.PersistentVolume) bool {
	a.tracked.Delete(pv.UID)
	return !a.draining.Load() && a.Provisioner.ShouldDelete(pv)
}

func (a adapter) Provision(ctx context.Context, o controller.ProvisionOptions) (*corev1.PersistentVolume, controller.ProvisioningState, error) {
	defer a.begin()()
	a.tracked.Set(o.PVC.UID, true)
	pv, err := a.Provisioner.Provision(ctx, o.PVC)
	if err != nil && !errors.Is(err, ErrDone) {
		// This state has the library keep the claim for its retry. Otherwise it would
		// log an error if the claim had left the node by then.
		return nil, controller.ProvisioningInBackground, err
	}
	a.tracked.Delete(o.PVC.UID)
	return pv.DeepCopy(), controller.ProvisioningFinished, ignored(err)
}

func (a adapter) Delete(ctx context.Context, pv *corev1.PersistentVolume) error {
	defer a.begin()()
	a.tracked.Set(pv.UID, true)
	err := a.Provisioner.Delete(ctx, pv)
	if errors.Is(err, ErrDone) {
		a.tracked.Delete(pv.UID)
	}
	return ignored(err)
}

// ignored turns ErrDone into the library's own error, which must not be wrapped.
func ignored(err error) error {
	if errors.Is(err, ErrDone) {
		return &controller.IgnoredError{Reason: err.Error()}
	}
	return err
}
