package move

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func subjectOf(move *v1alpha1.VolumeMove) events.Subject {
	return &corev1.ObjectReference{
		APIVersion: v1alpha1.Kind.GroupVersion().String(), Kind: v1alpha1.Kind.Kind, Namespace: move.Namespace, Name: move.Name, UID: move.UID,
	}
}

func (c *Controller) sayStarted(move *v1alpha1.VolumeMove) {
	for _, v := range move.Status.Try.Volumes {
		format := "Moving the volume from node %s to node %s (VolumeMove %s). Its pods are evicted once the bulk is copied."
		if v.OnePass {
			format = "Moving the volume from node %s to node %s (VolumeMove %s). It cannot be copied while it is in use, so its pods are down for the whole copy."
		}
		if v.Original == nil {
			format = "The pod cannot run on node %s, which has the source. The volume is made there, and moved to node %s (VolumeMove %s)."
		}
		c.Events.Normal(v.Claim, names.MoveStarted, format, v.From, move.Status.To, move.Name)
	}
}

func (c *Controller) warnWaiting(move *v1alpha1.VolumeMove, volumes []v1alpha1.Volume, cause error) {
	for _, v := range volumes {
		c.Events.WarnOnce(v.Claim, names.MoveWaiting, "The move to node %s is held up: %v", move.Status.To, cause)
	}
}

func (c *Controller) sayEnded(move *v1alpha1.VolumeMove, volumes []v1alpha1.Volume) {
	to, why := move.Status.To, move.Status.Message
	for _, v := range volumes {
		switch phase := move.Status.Phase; {
		case phase == v1alpha1.Done:
			c.Events.Normal(v.Claim, names.MoveSucceeded, "%s", strings.TrimSpace(fmt.Sprintf("Moved the volume from node %s to node %s. %s", v.From, to, why)))
		case phase == v1alpha1.Failed && v.Next != nil:
			c.Events.Warn(v.Claim, names.MoveFailed, "%s", why)
		case phase == v1alpha1.Failed:
			c.Events.Warn(v.Claim, names.MoveFailed, "The move to node %s failed, and has been undone: %s.", to, why)
		case phase == v1alpha1.Queued:
			c.Events.Normal(v.Claim, names.MoveCanceled, "The move to node %s has been undone, as %s. It is queued again.", to, why)
		default:
			c.Events.Normal(v.Claim, names.MoveCanceled, "The move to node %s has been undone, as %s.", to, why)
		}
	}
}

func (c *Controller) warnDamaged(about events.Subject, damage error) {
	c.Events.WarnOnce(about, names.MoveWaiting,
		"Nothing is changed in this move, as %v. Run the release that wrote it, or remove its finalizer and delete it.", damage)
}
