package journal

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// A Cluster is the API server. Its reads are live: absence needs proof.
type Cluster interface {
	// Claim returns nil if the claim with ref's UID is gone.
	Claim(ctx context.Context, ref *corev1.ObjectReference) (*model.Claim, error)
	// PV returns nil if there is none.
	PV(ctx context.Context, name string) (*corev1.PersistentVolume, error)
	CreatePV(ctx context.Context, pv *corev1.PersistentVolume) (*corev1.PersistentVolume, error)
	Secret(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error)
}

// Live returns the Cluster behind a client.
func Live(api typedcorev1.CoreV1Interface) Cluster { return live{api} }

type live struct{ api typedcorev1.CoreV1Interface }

func (l live) Claim(ctx context.Context, ref *corev1.ObjectReference) (*model.Claim, error) {
	pvc, err := client.ReadClaim(ctx, l.api, ref.Namespace, ref.Name)
	if pvc == nil || pvc.UID != ref.UID {
		return nil, err
	}
	return model.ClaimOf(pvc), nil
}

func (l live) PV(ctx context.Context, name string) (*corev1.PersistentVolume, error) {
	pv, err := l.api.PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("read PV %s: %w", name, err)
	}
	return pv, nil
}

func (l live) CreatePV(ctx context.Context, pv *corev1.PersistentVolume) (*corev1.PersistentVolume, error) {
	return l.api.PersistentVolumes().Create(ctx, pv, metav1.CreateOptions{})
}

func (l live) Secret(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error) {
	return volume.ReadSecret(ctx, l.api, ref)
}
