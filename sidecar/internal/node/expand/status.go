package expand

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// A step is one attempt to grow a volume.
type step struct {
	size int64
	// resumed says that an earlier call for this size may have succeeded.
	resumed bool
}

func progress(pvc *corev1.PersistentVolumeClaim) corev1.ClaimResourceStatus {
	return pvc.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
}

func withKubelet(pvc *corev1.PersistentVolumeClaim) bool {
	return progress(pvc) == corev1.PersistentVolumeClaimNodeResizePending || progress(pvc) == corev1.PersistentVolumeClaimNodeResizeInProgress
}

// nextStep returns the size to grow to, if it is our turn. refused is the size
// that the driver has last said a final no to.
func nextStep(pvc *corev1.PersistentVolumeClaim, refused int64) (s step, due bool) {
	asked, allocated := model.Bytes(pvc.Spec.Resources.Requests.Storage()), model.Bytes(pvc.Status.AllocatedResources.Storage())
	switch state := progress(pvc); {
	case withKubelet(pvc), state == corev1.PersistentVolumeClaimNodeResizeInfeasible && asked == allocated:
		return step{}, false
	case state == corev1.PersistentVolumeClaimControllerResizeInProgress && allocated > 0 && allocated != refused:
		return step{size: allocated, resumed: true}, true
	}
	return step{size: asked}, true
}

func (e *Expander) markStarted(ctx context.Context, c *state.Claim, size int64) error {
	return e.Local.Live.EditStatus(ctx, c.Subject(), func(pvc *corev1.PersistentVolumeClaim) {
		delete(pvc.Annotations, names.NoNodeExpansion)
		pvc.Status.AllocatedResources = storage(size)
		setProgress(pvc, corev1.PersistentVolumeClaimControllerResizeInProgress)
		addCondition(pvc, corev1.PersistentVolumeClaimResizing, "")
	})
}

func (e *Expander) markNodePending(ctx context.Context, c *state.Claim) error {
	return e.Local.Live.EditStatus(ctx, c.Subject(), func(pvc *corev1.PersistentVolumeClaim) {
		setProgress(pvc, corev1.PersistentVolumeClaimNodeResizePending)
		clearConditions(pvc)
		addCondition(pvc, corev1.PersistentVolumeClaimFileSystemResizePending,
			"Waiting for user to (re-)start a pod to finish file system resize of volume on node.")
	})
}

func (e *Expander) markDone(ctx context.Context, c *state.Claim, size int64) error {
	return e.Local.Live.EditStatus(ctx, c.Subject(), func(pvc *corev1.PersistentVolumeClaim) {
		metav1.SetMetaDataAnnotation(&pvc.ObjectMeta, names.NoNodeExpansion, "true")
		pvc.Status.Capacity = storage(size)
		pvc.Status.AllocatedResourceStatuses = nil
		clearConditions(pvc)
	})
}

func (e *Expander) markFailed(ctx context.Context, c *state.Claim, cause error, infeasible bool) error {
	return e.Local.Live.EditStatus(ctx, c.Subject(), func(pvc *corev1.PersistentVolumeClaim) {
		if infeasible {
			setProgress(pvc, corev1.PersistentVolumeClaimControllerResizeInfeasible)
		}
		addCondition(pvc, corev1.PersistentVolumeClaimControllerResizeError, "failed to expand pvc with "+cause.Error())
	})
}

func setProgress(pvc *corev1.PersistentVolumeClaim, state corev1.ClaimResourceStatus) {
	pvc.Status.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{corev1.ResourceStorage: state}
}

func addCondition(pvc *corev1.PersistentVolumeClaim, kind corev1.PersistentVolumeClaimConditionType, message string) {
	for i := range pvc.Status.Conditions {
		if pvc.Status.Conditions[i].Type == kind {
			pvc.Status.Conditions[i].Message = message
			return
		}
	}
	pvc.Status.Conditions = append(pvc.Status.Conditions, corev1.PersistentVolumeClaimCondition{
		Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now(), Message: message,
	})
}

func clearConditions(pvc *corev1.PersistentVolumeClaim) {
	ours := []corev1.PersistentVolumeClaimConditionType{
		corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending,
		corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError,
	}
	pvc.Status.Conditions = slices.DeleteFunc(pvc.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return slices.Contains(ours, c.Type)
	})
}
