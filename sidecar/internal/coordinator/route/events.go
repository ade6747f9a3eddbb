package route

import (
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func (r *Router) warnWaitingForSource(c *model.Claim, err error) {
	r.Events.WarnOnce(c.Subject(), names.WaitingForSource, "Waiting for %v.", err)
}

func (r *Router) warnSourceUnreachable(c *model.Claim, source model.Source, node, obstacle string) {
	r.Events.Warn(c.Subject(), names.SourceUnreachable,
		"%s can only be copied on node %s, which cannot be used: %s. Nothing is created until that changes. "+
			"If the driver copies between nodes, annotate the class with %s=any. With --mover-image and %s=allowed, the copy is moved to its pod.",
		source, node, obstacle, names.SourcePlacement, names.Move)
}

func (r *Router) warnHelperRescheduled(c *model.Claim) {
	r.Events.Warn(c.Subject(), names.HelperReleased,
		"The populator's claim for this one was released from node %s. This one is released too, so that another node can be chosen.", c.Selected)
}

func (r *Router) noteWaitingForClaims(c *model.Claim) {
	if r.Events.First(c.Subject(), "waits for claims on "+c.Selected) {
		r.Events.Normal(c.Subject(), names.WaitingForClaims,
			"Waiting for node %s to be selected for the other claims of the same pod, so that all are made together. The wait ends after about %s.", c.Selected, siblingTimeout)
	}
}

func (r *Router) warnPodIncomplete(c *model.Claim) {
	r.Events.Warn(c.Subject(), names.PodIncomplete,
		"Node %s was selected for this claim but not for the other claims of its pod. It is released so that all can be placed together.", c.Selected)
}

func (r *Router) warnCopiesCannotGrow(c *model.Claim) {
	r.Events.WarnOnce(c.Subject(), names.VolumeResizeFailed, "A volume on every node cannot be expanded. Create a larger claim in its place.")
}

func (r *Router) warnHeld(c *model.Claim, hold *state.Hold) {
	r.Events.WarnOnce(c.Subject(), names.WaitingForOldVolume, "No new volume is made. The claim waits for %s. %s", hold.For, hold.Advice)
}
