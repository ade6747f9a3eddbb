package modify

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
)

const (
	modifying   = corev1.PersistentVolumeClaimVolumeModifyingVolume
	modifyError = corev1.PersistentVolumeClaimVolumeModifyVolumeError
)

func wanted(pvc *corev1.PersistentVolumeClaim) string {
	return ptr.Deref(pvc.Spec.VolumeAttributesClassName, "")
}

func progress(pvc *corev1.PersistentVolumeClaim) corev1.ModifyVolumeStatus {
	return ptr.Deref(pvc.Status.ModifyVolumeStatus, corev1.ModifyVolumeStatus{})
}

// nextTarget returns the class to apply, or "" if the change has been called off. A change that is under way is
// resumed, unless the driver has given it a final answer and the claim names a class to go to instead.
func nextTarget(pvc *corev1.PersistentVolumeClaim, answered bool) (target string, resumed bool) {
	status := progress(pvc)
	underWay := status.Status == corev1.PersistentVolumeClaimModifyVolumeInProgress && status.TargetVolumeAttributesClassName != ""
	givesWay := answered && wanted(pvc) != ""
	if underWay && !givesWay {
		return status.TargetVolumeAttributesClassName, true
	}
	return wanted(pvc), false
}

func setProgress(pvc *corev1.PersistentVolumeClaim, status corev1.PersistentVolumeClaimModifyVolumeStatus, target, message string) {
	pvc.Status.ModifyVolumeStatus = &corev1.ModifyVolumeStatus{Status: status, TargetVolumeAttributesClassName: target}
	client.SetCondition(pvc, corev1.PersistentVolumeClaimCondition{Type: modifying, Message: fmt.Sprintf(message, target), LastProbeTime: metav1.Now()})
}

func markPending(pvc *corev1.PersistentVolumeClaim) {
	status := progress(pvc)
	status.Status = corev1.PersistentVolumeClaimModifyVolumePending
	pvc.Status.ModifyVolumeStatus = &status
}

func markStarted(pvc *corev1.PersistentVolumeClaim, target string) {
	setProgress(pvc, corev1.PersistentVolumeClaimModifyVolumeInProgress, target, "Modifying volume to %q is in progress.")
}

func markFailed(pvc *corev1.PersistentVolumeClaim, target string, cause error, final bool) {
	message := "Modifying volume to %q is still in progress."
	if final {
		message = "Modifying volume to %q failed. Waiting for retry."
	}
	status := corev1.PersistentVolumeClaimModifyVolumeInProgress
	if csiclient.InvalidArgument(cause) {
		status = corev1.PersistentVolumeClaimModifyVolumeInfeasible
	}
	setProgress(pvc, status, target, message)
	code, text := csiclient.Describe(cause)
	client.SetCondition(pvc, corev1.PersistentVolumeClaimCondition{Type: modifyError, Reason: code, Message: text, LastProbeTime: metav1.Now()})
}

func markDone(pvc *corev1.PersistentVolumeClaim, class string) {
	pvc.Status.ModifyVolumeStatus = nil
	pvc.Status.CurrentVolumeAttributesClassName = &class
	client.RemoveConditions(pvc, modifying, modifyError)
}

// markCanceled keeps the status, which is all that says how the last attempt ended.
func markCanceled(pvc *corev1.PersistentVolumeClaim) { client.RemoveConditions(pvc, modifying) }
