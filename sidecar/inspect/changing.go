package inspect

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// changing explains a bound claim that waits to grow, or for new attributes. Whichever is stuck comes first.
func (q inquiry) changing(ctx context.Context, home string, h *model.Heartbeat) (e Explanation, err error) {
	if q.claim.NeedsResize() {
		if e, err = q.growing(ctx, home, h); e.Stuck || err != nil || !q.claim.Needs.Overlaps(model.Modify) {
			return e, err
		}
	}
	return q.modifying(ctx, home, h)
}

func (q inquiry) condition(kind corev1.PersistentVolumeClaimConditionType) (message string, set bool) {
	conditions := q.object.Status.Conditions
	if i := slices.IndexFunc(conditions, func(c corev1.PersistentVolumeClaimCondition) bool { return c.Type == kind }); i >= 0 {
		return conditions[i].Message, true
	}
	return "", false
}

func (q inquiry) growing(ctx context.Context, home string, h *model.Heartbeat) (Explanation, error) {
	c, status := q.claim, q.object.Status
	if h != nil && !h.Serves.Overlaps(model.Resize) {
		return stuck("ResizeOff", "Give the sidecar --enable-resize, unless the driver runs a resizer of its own.",
			"Claim %s asks to grow, but the sidecar on node %s does not expand volumes.", c.Name, home), nil
	}
	growing := fine("Resizing", "Claim %s is growing on node %s. A file system grows once a pod mounts it.", c.Name, home)
	switch status.AllocatedResourceStatuses[corev1.ResourceStorage] {
	case corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimNodeResizeInProgress:
		return growing, nil
	case corev1.PersistentVolumeClaimNodeResizeInfeasible:
		message, _ := q.condition(corev1.PersistentVolumeClaimNodeResizeError)
		return stuck("ResizeFailed", "Mend what the message names. If the driver expands only on the node, lowering the request also works; otherwise the space is allocated already.",
			"Kubelet on node %s cannot grow claim %s to %s: %s", home, c.Name, status.AllocatedResources.Storage(), message), nil
	default:
	}
	failure, err := q.lastWarning(ctx, names.VolumeResizeFailed)
	if failure == nil {
		return growing, err
	}
	advice := "Mend what the message names, or lower the request."
	if _, final := q.condition(corev1.PersistentVolumeClaimControllerResizeError); !final {
		advice = "Free or add space on the node, or mend what else the message names. The volume may have grown in part, so its target stays " +
			status.AllocatedResources.Storage().String() + " whatever the claim asks for."
	}
	return stuck("ResizeFailed", advice, "The last attempt to grow claim %s failed: %s", c.Name, failure.Message), nil
}

func (q inquiry) modifying(ctx context.Context, home string, h *model.Heartbeat) (Explanation, error) {
	c, class := q.claim, ptr.Deref(q.object.Spec.VolumeAttributesClassName, "")
	status := ptr.Deref(q.object.Status.ModifyVolumeStatus, corev1.ModifyVolumeStatus{})
	cause, failed := q.condition(corev1.PersistentVolumeClaimVolumeModifyVolumeError)
	switch {
	case h != nil && !h.Serves.Overlaps(model.Modify) && !c.ModifyBegun:
		return stuck("ModifyOff", "Give the sidecar --enable-modify, unless the driver runs a resizer of its own.",
			"Claim %s asks for VolumeAttributesClass %s, but the sidecar on node %s does not modify volumes.", c.Name, class, home), nil
	case status.Status == corev1.PersistentVolumeClaimModifyVolumePending:
		return stuck("AttributesClassMissing", "Create that class, or name another.", "Claim %s asks for VolumeAttributesClass %s, which does not exist for driver %s.", c.Name, class, q.Driver), nil
	case status.Status == corev1.PersistentVolumeClaimModifyVolumeInfeasible:
		return stuck("ModifyFailed", "Name another VolumeAttributesClass, or the one that the claim had.", "The driver refuses VolumeAttributesClass %s for claim %s: %s", status.TargetVolumeAttributesClassName, c.Name, cause), nil
	case failed:
		return stuck("ModifyFailed", "Mend what the message names, and it is tried again.", "The last attempt to give claim %s VolumeAttributesClass %s failed: %s", c.Name, status.TargetVolumeAttributesClassName, cause), nil
	}
	failure, err := q.lastWarning(ctx, names.VolumeModifyFailed)
	if failure != nil && failure.Source.Component != q.Driver+"_coordinator" {
		return stuck("ModifyFailed", "Mend what the message names, and it is tried again.", "The attributes of claim %s have not changed: %s", c.Name, failure.Message), nil
	}
	return fine("Modifying", "Node %s is giving claim %s VolumeAttributesClass %s.", home, c.Name, class), err
}
