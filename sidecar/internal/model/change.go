package model

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// A Change is how a claim's resize, and the change of its attributes, stand.
type Change struct {
	// Since is when the present step began, in Unix seconds.
	Since int64
	// Allocated is the size that is being tried. WithKubelet says that the driver has done its part.
	Allocated   int64
	WithKubelet bool
	// The errors are the messages of the conditions.
	DriverError, KubeletError, ModifyError string
	// Attributes is the class that is asked for.
	Attributes string
	Modify     corev1.ModifyVolumeStatus
}

// Change is empty unless the claim Needs something.
func (c *Claim) Change() Change { return ptr.Deref(c.change, Change{}) }

func changeOf(pvc *corev1.PersistentVolumeClaim) *Change {
	progress := pvc.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
	change := &Change{
		Since:       max(LastWrite(pvc).Unix(), pvc.CreationTimestamp.Unix()),
		Allocated:   Bytes(pvc.Status.AllocatedResources.Storage()),
		WithKubelet: progress == corev1.PersistentVolumeClaimNodeResizePending || progress == corev1.PersistentVolumeClaimNodeResizeInProgress,
		Attributes:  ptr.Deref(pvc.Spec.VolumeAttributesClassName, ""),
		Modify:      ptr.Deref(pvc.Status.ModifyVolumeStatus, corev1.ModifyVolumeStatus{}),
	}
	if progress == corev1.PersistentVolumeClaimNodeResizeInfeasible {
		change.KubeletError = "the size is infeasible"
	}
	for _, c := range pvc.Status.Conditions {
		message := fmt.Sprintf("%.1000s", c.Message)
		switch c.Type {
		case corev1.PersistentVolumeClaimControllerResizeError:
			change.DriverError = message
		case corev1.PersistentVolumeClaimNodeResizeError:
			change.KubeletError = message
		case corev1.PersistentVolumeClaimVolumeModifyVolumeError:
			change.ModifyError = message
		case corev1.PersistentVolumeClaimFileSystemResizePending:
			change.WithKubelet = true
		}
		if !c.LastTransitionTime.IsZero() {
			change.Since = min(change.Since, c.LastTransitionTime.Unix())
		}
	}
	return change
}
