package route

import (
	"context"
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// hold keeps a claim from its node and says why, or binds it to the PV that is reserved for it.
func (r *Router) hold(ctx context.Context, c *model.Claim, hold *state.Hold) error {
	if err := r.setRoute(ctx, c, ""); err != nil {
		return err
	}
	if hold.Reserved != nil && hold.Claim.UID == c.UID {
		bound, err := r.Writer.Bind(ctx, c, hold.Reserved)
		if bound || err != nil {
			return err
		}
	}
	r.warnHeld(c, hold)
	return nil
}

// strandsPod reports whether the scheduler chose c's node before another of the pod's claims got an old volume elsewhere.
// The scheduler never takes a choice back.
func (r *Router) strandsPod(c *model.Claim) bool {
	node, pods := r.View.Nodes.Get(c.Selected), r.View.PodsOf(c)
	if !c.Scheduled || node == nil || len(pods) != 1 {
		return false
	}
	return slices.ContainsFunc(r.View.Mounted(pods[0]), func(other *model.Claim) bool {
		pv := r.View.Volumes.Get(other.Volume)
		settledOnANode := pv != nil && r.View.Origin(pv) != "" && pv.MovedBy() == ""
		return settledOnANode && !r.View.Admitter(pv.Affinity)(node)
	})
}

func (r *Router) rescheduleStranding(ctx context.Context, c *model.Claim) error {
	rescheduled, err := r.Writer.Reschedule(ctx, c)
	if rescheduled {
		r.warnPodIncomplete(c)
	}
	return err
}
