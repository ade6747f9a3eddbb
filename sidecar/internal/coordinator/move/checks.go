package move

import (
	"context"
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/replace"
)

// checkWanted returns a setback unless the move is still asked for, and its claims and PVs are as it expects.
func (r *run) checkWanted() error {
	if why := calledOff(r.move); why != "" {
		return undo(v1alpha1.Canceled, "%s", why)
	}
	if r.off {
		return undo(v1alpha1.Canceled, "moves have been turned off")
	}
	return r.each(r.checkPart)
}

func (r *run) checkPart(p part) error {
	if p.claim == nil || p.claim.DeletionTimestamp != nil {
		return r.retry("claim %s was deleted", p.Claim.Name)
	}
	if slices.Contains(r.Node(r.status.To).InService, p.Target) {
		return undo(v1alpha1.Failed,
			"the claim has already had the volume of PV %s, so etcd has been restored from a backup. That PV has the later data", p.Target)
	}
	if p.Original != nil {
		return r.checkPV(p)
	}
	if c := model.ClaimOf(p.claim); c.Volume != "" || c.Selected != r.status.To {
		return undo(v1alpha1.Canceled, "claim %s no longer waits for a volume on node %s", c.Name, r.status.To)
	}
	return nil
}

func (r *run) checkPV(p part) error {
	name, phase := p.Original.Name, r.status.Phase
	switch shape := r.shapeOf(p); {
	case phase == v1alpha1.Syncing && (shape != fenced || p.pv.DeletionTimestamp != nil):
		return undo(v1alpha1.Failed, "PV %s was deleted or replaced during the last pass", name)
	case phase == v1alpha1.Fencing && shape == foreign:
		return undo(v1alpha1.Failed, "someone else has made PV %s again", name)
	case phase == v1alpha1.Fencing && shape == absent:
		return nil
	case !r.try().Fenced && (shape != original || p.pv.UID != p.Original.UID || p.pv.DeletionTimestamp != nil):
		return undo(v1alpha1.Failed, "PV %s was deleted or replaced", name)
	case !r.try().Fenced && phase != v1alpha1.Preparing && !r.holds(p.pv):
		return r.retry("PV %s lost its annotation %s", name, names.MovedBy)
	}
	if finalizer := replace.Obstacle(p.pv); finalizer != "" {
		return undo(v1alpha1.Failed, "PV %s has got the finalizer %s, which would keep it from being made again", name, finalizer)
	}
	return nil
}

// checkFaults returns a setback for what is known to have gone wrong, with no wait for it to pass.
func (r *run) checkFaults() error {
	to := r.status.To
	target := r.Node(to)
	if target.state == placement.NoNode {
		return r.retry("node %s no longer exists", to)
	}
	if target.notReady && r.try().Fenced {
		return r.retry("node %s is not ready", to)
	}
	return r.each(func(p part) error {
		if target.Misses(p.Target) {
			return r.retry("node %s has lost the new volume", to)
		}
		// Behind the fence, a source that dies after the last pass has done its part.
		if r.Node(p.From).state == placement.NoNode && !r.try().Fenced {
			return r.retry("node %s no longer exists", p.From)
		}
		return nil
	})
}

// checkNodes returns nil if all of the move's nodes serve.
func (r *run) checkNodes() error {
	if err := r.checkNode(r.status.To); err != nil {
		return err
	}
	return r.each(func(p part) error { return r.checkNode(p.From) })
}

// checkNode returns nil if a node serves. One that is out of service for long is a setback.
func (r *run) checkNode(name string) error {
	outage := timer{r.try().Name, "node " + name}
	node := r.Node(name)
	trouble := string(node.state)
	switch {
	case node.notReady:
		trouble = "not ready"
	case node.state == placement.Serving || node.state == placement.Failing:
		r.timers.Delete(outage)
		return nil
	}
	if r.timers.Left(outage, outageGraces*r.grace) > 0 {
		return waitFor("node %s (%s)", name, trouble)
	}
	return r.retry("node %s is out of service (%s)", name, trouble)
}

// checkPlacement returns a setback if the scheduler would no longer place the claims' pods on the target.
func (r *run) checkPlacement(ctx context.Context) error {
	obstacle, err := r.Obstacle(ctx, r.status.To, r.try().Volumes)
	if err != nil {
		return err
	}
	if obstacle != "" {
		return r.retry("node %s no longer suits: %s", r.status.To, obstacle)
	}
	return nil
}
