package diagnosis

import (
	"cmp"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// changing explains a bound claim that waits to grow, or for new attributes. Whichever is stuck comes first.
// where names its node, whose heartbeat may be nil.
func (q Case) changing(where string, h *model.Heartbeat) Finding {
	f := Finding{Reason: Resizing}
	if q.Claim.NeedsResize() {
		f = q.growing(where, h)
	}
	if !f.Stuck() && q.Claim.Needs.Overlaps(model.Modify) {
		f = q.modifying(where, h)
	}
	change := q.Claim.Change()
	// Kubelet grows a file system only while a pod has it.
	unmounted := change.WithKubelet && (q.Pod == nil || q.Pod.Pending)
	if waited := since(q.Now, change.Since); !f.Stuck() && !unmounted && waited > q.patience(slowGraces) {
		return stuck(Unknown, "See the claim's events, and the logs of the driver, its sidecar and kubelet on "+where+".", "%s That has gone on for %s.", f.Cause, waited)
	}
	return f
}

func (q Case) growing(where string, h *model.Heartbeat) Finding {
	c, change := q.Claim, q.Claim.Change()
	if h != nil && !h.Serves.Overlaps(model.Resize) {
		return stuck(ResizeOff, "Give the sidecar --enable-resize, unless the driver runs a resizer of its own.",
			"Claim %s asks to grow, but the sidecar on %s does not expand volumes.", c.Name, where)
	}
	failure := q.Warnings.last(names.VolumeResizeFailed)
	switch {
	case change.KubeletError != "":
		return stuck(ResizeFailed, "Mend what the message names. If the driver expands only on the node, lowering the request also works; otherwise the space is allocated already.",
			"Kubelet on %s cannot grow claim %s to %s: %s", where, c.Name, model.Size(change.Allocated), change.KubeletError)
	case change.WithKubelet:
	case change.DriverError != "":
		return stuck(ResizeFailed, fmt.Sprintf("Mend what the message names, such as by freeing space. Or lower the request to any size above %s, with: %s. Or %s",
			model.Size(c.Capacity), resizeCommand(c), q.moveAdvice(c, "")),
			"The last attempt to grow claim %s failed: %s", c.Name, cmp.Or(failure, &Warning{Message: change.DriverError}).Message)
	case failure != nil:
		return stuck(ResizeFailed, fmt.Sprintf("Mend what the message names. The volume may have grown in part, so its target stays %s until the driver answers.", model.Size(change.Allocated)),
			"The last attempt to grow claim %s failed: %s", c.Name, failure.Message)
	}
	return fineAs(Resizing, "Claim %s is growing on %s. A file system grows once a pod mounts it.", c.Name, where)
}

func resizeCommand(c *model.Claim) string {
	return fmt.Sprintf(`kubectl patch pvc %s -n %s -p '{"spec":{"resources":{"requests":{"storage":"SIZE"}}}}'`, c.Name, c.Namespace)
}

func (q Case) modifying(where string, h *model.Heartbeat) Finding {
	c, change := q.Claim, q.Claim.Change()
	const mend = "Mend what the message names, and it is tried again."
	failure := q.Warnings.last(names.VolumeModifyFailed)
	switch {
	case h != nil && !h.Serves.Overlaps(model.Modify) && !c.ModifyBegun:
		return stuck(ModifyOff, "Give the sidecar --enable-modify, unless the driver runs a resizer of its own.",
			"Claim %s asks for VolumeAttributesClass %s, but the sidecar on %s does not modify volumes.", c.Name, change.Attributes, where)
	case change.Modify.Status == corev1.PersistentVolumeClaimModifyVolumePending:
		return stuck(AttributesClassMissing, "Create that class, or name another.",
			"Claim %s asks for VolumeAttributesClass %s, which does not exist for its driver.", c.Name, change.Attributes)
	case change.Modify.Status == corev1.PersistentVolumeClaimModifyVolumeInfeasible:
		return stuck(ModifyFailed, "Name another VolumeAttributesClass, or the one that the claim had.",
			"The driver refuses VolumeAttributesClass %s for claim %s: %s", change.Modify.TargetVolumeAttributesClassName, c.Name, change.ModifyError)
	case change.ModifyError != "":
		return stuck(ModifyFailed, mend,
			"The last attempt to give claim %s VolumeAttributesClass %s failed: %s", c.Name, change.Modify.TargetVolumeAttributesClassName, change.ModifyError)
	case failure != nil && !strings.HasSuffix(failure.Component, "_coordinator"):
		return stuck(ModifyFailed, mend, "The attributes of claim %s have not changed: %s", c.Name, failure.Message)
	}
	return fineAs(Modifying, "Claim %s is getting VolumeAttributesClass %s on %s.", c.Name, change.Attributes, where)
}
