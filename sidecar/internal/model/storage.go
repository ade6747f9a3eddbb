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
	ManagedBy       string
	// Publisher is the node whose sidecar keeps it, or empty if that is not one of ours.
	Publisher string
}

// CapacityOf reads a capacity object.
func CapacityOf(object *storagev1.CSIStorageCapacity) *Capacity {
	return &Capacity{
		Namespace:       intern(object.Namespace),
		Name:            object.Name,
		UID:             object.UID,
		ResourceVersion: object.ResourceVersion,
		Created:         object.CreationTimestamp.Time,
		ManagedBy:       object.Labels[names.CapacityManagedBy],
		Publisher:       object.Annotations[names.Publisher],
	}
}

// A Registration is a CSINode: the drivers that a node's kubelet knows.
type Registration struct {
	Node    string
	Drivers []string
	// MaxVolumes is how many of our driver's volumes the node's pods may have, or nil for any number.
	MaxVolumes *int32
}

// RegistrationOf returns a function that reads a CSINode, and gives nil unless it lists driver.
func RegistrationOf(driver string) func(*storagev1.CSINode) *Registration {
	return func(node *storagev1.CSINode) *Registration {
		r := &Registration{Node: node.Name}
		for _, listed := range node.Spec.Drivers {
			r.Drivers = append(r.Drivers, intern(listed.Name))
			if listed.Name == driver && listed.Allocatable != nil {
				r.MaxVolumes = listed.Allocatable.Count
			}
		}
		if !slices.Contains(r.Drivers, driver) {
			return nil
		}
		return r
	}
}
