package move

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func warnRefused(recorder *events.Recorder, c *model.Claim, why string) {
	if recorder.First(c.Subject(), "move to "+c.Move().Request) {
		recorder.Warn(c.Subject(), names.MoveRefused, "The volume cannot be moved: %s. It is moved if that changes while the claim still asks for it.", why)
	}
}

func (c *Controller) sayStarted(r *Record) {
	for _, v := range r.Volumes {
		if v.Original == nil {
			c.Events.Normal(v.Claim, names.MoveStarted, "The pod cannot run on node %s, which has the source. The volume is made there, and moved to node %s (%s).", v.From, r.To, r.Name())
		} else {
			c.Events.Normal(v.Claim, names.MoveStarted, "Moving the volume from node %s to node %s (%s). Its pods are evicted once the bulk is copied.", v.From, r.To, r.Name())
		}
	}
}

func (c *Controller) warnWaiting(r *run, cause error) {
	for _, v := range r.Volumes {
		c.Events.WarnOnce(v.Claim, names.MoveWaiting, "The move to node %s is held up: %v", r.To, cause)
	}
}

func (c *Controller) sayEnded(r *run) {
	for _, v := range r.Volumes {
		switch r.Outcome {
		case model.MoveDone:
			c.Events.Normal(v.Claim, names.MoveSucceeded, "%s", strings.TrimSpace(fmt.Sprintf("Moved the volume from node %s to node %s. %s", v.From, r.To, r.Why)))
		case model.MoveFailed:
			c.Events.Warn(v.Claim, names.MoveFailed, "The move to node %s failed, and has been undone: %s.", r.To, r.Why)
		case model.MoveQueued:
			c.Events.Normal(v.Claim, names.MoveCanceled, "The move to node %s has been undone, as %s. It starts again if it is still asked for.", r.To, r.Why)
		default:
			c.Events.Normal(v.Claim, names.MoveCanceled, "The move to node %s has been undone, as %s.", r.To, r.Why)
		}
	}
}

func (c *Controller) warnDamaged(r *Record) {
	about := &corev1.ObjectReference{APIVersion: "v1", Kind: "ConfigMap", Namespace: c.Namespace, Name: r.Name(), UID: r.object.UID}
	c.Events.WarnOnce(about, names.MoveWaiting, "Nothing is changed, as %v. Run the release that wrote it, or remove its finalizer and delete it.", r.damage)
}

func (r *retirer) warnKeptForSnapshots(pv *model.Volume, snapshots int) {
	r.Events.WarnOnce(pv.Subject(), names.SourceKept, "Claim %s has moved away from this volume, which is kept for its %s. It is deleted after the last.",
		pv.RetiredFrom(), model.Count(snapshots, "snapshot"))
}
