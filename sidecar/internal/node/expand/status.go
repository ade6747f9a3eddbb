package expand

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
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
	state := progress(pvc)
	return state == corev1.PersistentVolumeClaimNodeResizePending || state == corev1.PersistentVolumeClaimNodeResizeInProgress ||
		onlyCondition(pvc, corev1.PersistentVolumeClaimFileSystemResizePending)
}

// onlyCondition reports whether a condition is all that tells of a resize. Before 1.32, Kubernetes does not store its progress.
func onlyCondition(pvc *corev1.PersistentVolumeClaim, kind corev1.PersistentVolumeClaimConditionType) bool {
	ofKind := func(c corev1.PersistentVolumeClaimCondition) bool { return c.Type == kind }
	return progress(pvc) == "" && slices.ContainsFunc(pvc.Status.Conditions, ofKind)
}

// A situation is what decides the next step, besides the claim.
type situation struct {
	// refused is the size that the driver has last said a final no to.
	refused int64
	// grown is the size that the driver has really allocated. It is zero for one that expands only on the node.
	grown int64
}

// nextStep returns the size to grow to, if it is our turn. Quota charges for that
// size, so it is never below what the driver has allocated.
func nextStep(pvc *corev1.PersistentVolumeClaim, now situation) (s step, due bool) {
	asked := model.Bytes(pvc.Spec.Resources.Requests.Storage())
	allocated := model.Bytes(pvc.Status.AllocatedResources.Storage())
	canBeLowered := asked < allocated && now.grown <= 0
	switch state := progress(pvc); {
	case withKubelet(pvc):
		return step{}, false
	case state == corev1.PersistentVolumeClaimNodeResizeInfeasible && allocated > 0 && !canBeLowered:
		return step{size: allocated, resumed: true}, true // Kubelet has to finish this size before any other.
	case state == corev1.PersistentVolumeClaimControllerResizeInProgress && allocated > 0 && allocated != now.refused:
		return step{size: allocated, resumed: true}, true
	}
	return step{size: max(asked, now.grown), resumed: onlyCondition(pvc, corev1.PersistentVolumeClaimResizing)}, true
}

func (e *Expander) markStarted(ctx context.Context, c *state.Claim, size int64) error {
	return e.Local.Live.EditStatus(ctx, c.Subject(), func(pvc *corev1.PersistentVolumeClaim) {
		delete(pvc.Annotations, names.NoNodeExpansion)
		if model.Bytes(pvc.Status.AllocatedResources.Storage()) != size {
			clearConditions(pvc) // Those were about another size.
		}
		setStorage(&pvc.Status.AllocatedResources, size)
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
		setStorage(&pvc.Status.Capacity, size)
		delete(pvc.Status.AllocatedResourceStatuses, corev1.ResourceStorage)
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

// markInDoubt takes back an earlier final error, which would suggest that the request can be lowered.
func (e *Expander) markInDoubt(ctx context.Context, c *state.Claim) error {
	return e.Local.Live.EditStatus(ctx, c.Subject(), func(pvc *corev1.PersistentVolumeClaim) {
		client.RemoveConditions(pvc, corev1.PersistentVolumeClaimControllerResizeError)
	})
}

// setProgress and setStorage leave the entries of other resources, which other controllers own.
func setProgress(pvc *corev1.PersistentVolumeClaim, state corev1.ClaimResourceStatus) {
	if pvc.Status.AllocatedResourceStatuses == nil {
		pvc.Status.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{}
	}
	pvc.Status.AllocatedResourceStatuses[corev1.ResourceStorage] = state
}

func setStorage(list *corev1.ResourceList, size int64) {
	updated := corev1.ResourceList{}
	maps.Copy(updated, *list)
	maps.Copy(updated, storage(size))
	*list = updated
}

func addCondition(pvc *corev1.PersistentVolumeClaim, kind corev1.PersistentVolumeClaimConditionType, message string) {
	client.SetCondition(pvc, corev1.PersistentVolumeClaimCondition{Type: kind, Message: message})
}

func clearConditions(pvc *corev1.PersistentVolumeClaim) {
	client.RemoveConditions(pvc, corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending,
		corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError)
}
