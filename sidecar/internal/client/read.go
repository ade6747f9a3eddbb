package client

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

// ReadClaim returns a claim as the API server has it now, or nil if there is none.
func ReadClaim(ctx context.Context, api typedcorev1.PersistentVolumeClaimsGetter, namespace, name string) (*corev1.PersistentVolumeClaim, error) {
	pvc, err := api.PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("read claim %s/%s: %w", namespace, name, err)
	}
	return pvc, nil
}
