package client

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// SetCondition makes a condition of a claim true. One that was true already keeps its time of transition.
func SetCondition(pvc *corev1.PersistentVolumeClaim, condition corev1.PersistentVolumeClaimCondition) {
	condition.Status = corev1.ConditionTrue
	condition.LastTransitionTime = metav1.Now()
	for i, old := range pvc.Status.Conditions {
		if old.Type == condition.Type {
			condition.LastTransitionTime = old.LastTransitionTime
			pvc.Status.Conditions[i] = condition
			return
		}
	}
	pvc.Status.Conditions = append(pvc.Status.Conditions, condition)
}

// RemoveConditions removes conditions of a claim.
func RemoveConditions(pvc *corev1.PersistentVolumeClaim, kinds ...corev1.PersistentVolumeClaimConditionType) {
	pvc.Status.Conditions = slices.DeleteFunc(pvc.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return slices.Contains(kinds, c.Type)
	})
}
