package model

import (
	"bytes"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A PV from a backup names a claim that the cluster never had, so Kubernetes marks it Released, just as if that claim had been deleted.
// What tells the two apart is who wrote the object, which the API server notes.

const (
	// admissionTime is the most that a new object's managed fields are older than the object.
	admissionTime = 30 * time.Second
	// releasedWithin is how long Kubernetes may take to mark the PVs of a large restore Released.
	releasedWithin = 10 * time.Minute
)

// isOriginal reports whether a provisioner wrote this very object, or the coordinator has seen it bound.
func isOriginal(pv *corev1.PersistentVolume) bool {
	if namesItself(pv, names.WasBound) {
		return true
	}
	for _, entry := range pv.ManagedFields {
		if entry.FieldsV1 == nil || entry.Time == nil || !bytes.Contains(entry.FieldsV1.GetRawBytes(), []byte(`"f:volumeHandle"`)) {
			continue
		}
		// Velero restores the managed fields too, with their old times.
		fresh := entry.Time.Add(admissionTime).After(pv.CreationTimestamp.Time)
		return fresh && strings.Contains(entry.Manager, "provisioner")
	}
	return false
}

func releasedAtOnce(pv *corev1.PersistentVolume) bool {
	released := pv.Status.LastPhaseTransitionTime
	return pv.Status.Phase == corev1.VolumeReleased && released != nil && released.Sub(pv.CreationTimestamp.Time) < releasedWithin
}

// DeletionConfirmed reports whether an admin has asked for the volume of this very PV to be deleted.
func DeletionConfirmed(pv *corev1.PersistentVolume) bool { return namesItself(pv, names.ConfirmDelete) }

func namesItself(pv *corev1.PersistentVolume, annotation string) bool {
	return pv.UID != "" && strings.EqualFold(strings.TrimSpace(pv.Annotations[annotation]), string(pv.UID))
}
