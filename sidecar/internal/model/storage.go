package model

import (
	"slices"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Capacity is a CSIStorageCapacity.
type Capacity struct {
	Namespace, Name string
	UID             types.UID
	ResourceVersion string
	Created         time.Time
	Class           string
	ManagedBy       string
	// Publisher is the node whose sidecar keeps it, or empty if that is not one of ours.
	Publisher string
	Space
}

// CapacityOf reads a capacity object.
func CapacityOf(object *storagev1.CSIStorageCapacity) *Capacity {
	c := &Capacity{
		Namespace:       intern(object.Namespace),
		Name:            object.Name,
		UID:             object.UID,
		ResourceVersion: object.ResourceVersion,
		Created:         object.CreationTimestamp.Time,
		Class:           intern(object.StorageClassName),
		ManagedBy:       object.Labels[names.CapacityManagedBy],
		Publisher:       object.Annotations[names.Publisher],
	}
	if object.Capacity != nil {
		c.Free = new(object.Capacity.Value())
	}
	if object.MaximumVolumeSize != nil {
		c.Largest = new(object.MaximumVolumeSize.Value())
	}
	return c
}

// RegistrationOf returns a function that gives a CSINode's name if it lists driver, and nil if not.
func RegistrationOf(driver string) func(*storagev1.CSINode) *string {
	return func(node *storagev1.CSINode) *string {
		if slices.ContainsFunc(node.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driver }) {
			return new(node.Name)
		}
		return nil
	}
}
