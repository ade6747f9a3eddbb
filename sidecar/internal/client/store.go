package client

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A Store is the API of one kind of object.
type Store[T any] interface {
	Get(context.Context, string, metav1.GetOptions) (*T, error)
	Create(context.Context, *T, metav1.CreateOptions) (*T, error)
	Update(context.Context, *T, metav1.UpdateOptions) (*T, error)
	Delete(context.Context, string, metav1.DeleteOptions) error
}

// Get returns nil for an object that does not exist.
func Get[T any](ctx context.Context, s Store[T], name string) (*T, error) {
	object, err := s.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, Failure(err, "read "+name)
	}
	return object, nil
}

// Create is content with an object that exists already.
func Create[T any](ctx context.Context, s Store[T], object *T) error {
	if _, err := s.Create(ctx, object, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return nil
}

// Delete is content with an object that is gone already.
func Delete[T any](ctx context.Context, s Store[T], name string) error {
	return Failure(s.Delete(ctx, name, metav1.DeleteOptions{}), "delete "+name)
}

// UpdatePV writes a PV in place. It fails with a conflict if the PV has changed since it was read.
func UpdatePV(ctx context.Context, s Store[corev1.PersistentVolume], pv *corev1.PersistentVolume) error {
	stored, err := s.Update(ctx, pv, metav1.UpdateOptions{})
	if err != nil {
		return fmt.Errorf("write PV %s: %w", pv.Name, err)
	}
	*pv = *stored
	return nil
}

// DeletePV fails with a conflict if the PV has changed since it was read.
func DeletePV(ctx context.Context, s Store[corev1.PersistentVolume], pv *corev1.PersistentVolume) error {
	if pv.DeletionTimestamp != nil {
		return nil
	}
	if err := s.Delete(ctx, pv.Name, Unchanged(pv.UID, pv.ResourceVersion)); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("delete PV %s: %w", pv.Name, err)
	}
	return nil
}
