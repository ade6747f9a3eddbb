package move

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A moveStore is the API of VolumeMoves.
type moveStore interface {
	client.Store[v1alpha1.VolumeMove]
	UpdateStatus(context.Context, *v1alpha1.VolumeMove, metav1.UpdateOptions) (*v1alpha1.VolumeMove, error)
}

// objects is the ledger of VolumeMoves.
type objects struct{ api moveStore }

func (o objects) get(ctx context.Context, name string) (*v1alpha1.VolumeMove, error) {
	return client.Get(ctx, o.api, name)
}

func (o objects) save(ctx context.Context, move *v1alpha1.VolumeMove) error {
	stored, err := o.api.UpdateStatus(ctx, move, metav1.UpdateOptions{})
	if err != nil {
		return err
	}
	move.ObjectMeta = stored.ObjectMeta
	return nil
}

// open keeps a move from being deleted before it has been finished or undone.
func (o objects) open(ctx context.Context, move *v1alpha1.VolumeMove) error {
	if slices.Contains(move.Finalizers, names.MoveFinalizer) {
		return nil
	}
	move.Finalizers = append(move.Finalizers, names.MoveFinalizer)
	return o.update(ctx, move)
}

func (o objects) close(ctx context.Context, move *v1alpha1.VolumeMove) error {
	if !slices.Contains(move.Finalizers, names.MoveFinalizer) {
		return nil
	}
	move.Finalizers = withoutFinalizer(move.Finalizers)
	return o.update(ctx, move)
}

func withoutFinalizer(finalizers []string) []string {
	return slices.DeleteFunc(slices.Clone(finalizers), func(f string) bool { return f == names.MoveFinalizer })
}

func (o objects) update(ctx context.Context, move *v1alpha1.VolumeMove) error {
	stored, err := o.api.Update(ctx, move, metav1.UpdateOptions{})
	if err != nil {
		return fmt.Errorf("write VolumeMove %s: %w", move.Name, err)
	}
	move.ObjectMeta = stored.ObjectMeta
	return nil
}

// damage says why the status of a move that is under way cannot be acted on, or returns nil.
func damage(status v1alpha1.VolumeMoveStatus) error {
	incomplete := func(v v1alpha1.Volume) bool {
		notCSI := func(pv *corev1.PersistentVolume) bool { return pv != nil && pv.Spec.CSI == nil }
		return v.Claim == nil || notCSI(v.Original) || notCSI(v.Next) || (status.Phase.Committed() && v.Next == nil)
	}
	switch try := status.Try; {
	case steps[status.Phase] == nil:
		return fmt.Errorf("its phase %q is unknown", status.Phase)
	case try == nil || try.Name == "" || status.To == "" || status.AdvancedAt == nil:
		return errors.New("its status is incomplete")
	case len(try.Volumes) == 0 || slices.ContainsFunc(try.Volumes, incomplete):
		return errors.New("its volumes are incomplete")
	}
	return nil
}
