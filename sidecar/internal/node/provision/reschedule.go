package provision

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/provision/library"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// rescheduleFull reschedules a gang that does not fit, and stops advertising capacity for it.
func (p *Provisioner) rescheduleFull(ctx context.Context, gang []*state.Claim, failedClaim *state.Claim, cause error) error {
	gang = slices.DeleteFunc(slices.Clone(gang), p.hasPV)
	advice := ""
	if class := p.Local.Class(failedClaim.Class); class != nil {
		_, again := p.refused.Get(failedClaim.UID)
		p.refused.Set(failedClaim.UID, nil, refusalMemory)
		p.Capacity.Refused(ctx, class.Name, largestIn(gang, class.Name), again)
		if !p.steerable(class) {
			advice = class.RepeatWarning()
		}
	}
	return p.rescheduleGang(ctx, gang, failedClaim, names.ProvisioningFailed, cause, advice)
}

// refusalMemory is how long a claim that comes back counts as having ignored its refusal.
const refusalMemory = 20 * time.Minute

// reschedule undoes a gang of which failedClaim cannot be made here, and reschedules it.
func (p *Provisioner) reschedule(
	ctx context.Context, gang []*state.Claim, failedClaim *state.Claim, reason names.Reason, cause error, advice string,
) error {
	p.undo(ctx, gang)
	return p.rescheduleGang(ctx, slices.DeleteFunc(slices.Clone(gang), p.hasPV), failedClaim, reason, cause, advice)
}

// rescheduleGang reschedules all of a gang: the scheduler does not notice if only a later claim of a pod is rescheduled.
func (p *Provisioner) rescheduleGang(
	ctx context.Context, gang []*state.Claim, failedClaim *state.Claim, reason names.Reason, cause error, advice string,
) error {
	what := "this claim"
	if len(gang) > 1 {
		what = fmt.Sprintf("claim %s together with the other claims of its pod", failedClaim.Name)
	}
	why := fmt.Sprintf("Node %s cannot take %s: %v.", p.Local.NodeName, what, cause)
	for _, member := range gang {
		if err := p.rescheduleClaim(ctx, member, reason, why, advice); err != nil {
			return err
		}
	}
	return library.ErrDone
}

// repeatWarning is the advice for a class whose claims a withdrawn node still attracts.
func (p *Provisioner) repeatWarning(name string) string {
	class := p.Local.Class(name)
	if class == nil || p.steerable(class) {
		return ""
	}
	if p.Local.Serving() || !class.Guarded() {
		return class.RepeatWarning()
	}
	return ""
}

// largestIn returns the size to stop advertising. The scheduler checks claims one
// by one, so ruling out the largest rules out the pod, and the fewest others.
func largestIn(gang []*state.Claim, class string) (size int64) {
	for _, c := range gang {
		if c.Class == class {
			size = max(size, c.Bytes)
		}
	}
	return size
}

func (p *Provisioner) rescheduleClaim(ctx context.Context, c *state.Claim, reason names.Reason, cause, advice string) error {
	if latest := p.stillAssigned(c); latest != nil {
		c = latest // What was found holds for the claim, and not just for the version that we began with.
	}
	rescheduled, err := p.writeReschedule(ctx, c, reason)
	switch {
	case rescheduled:
		p.warnRescheduled(c, reason, cause, advice)
		if reason != names.ProvisioningFailed {
			p.Metrics.Rescued(reason)
		}
	case loop.Postponed(err) > 0:
		p.claims.AddAfter(c.Key(), loop.Postponed(err))
		return nil
	case err == nil:
		p.claims.AddAfter(c.Key(), time.Second) // It changed under us, perhaps in a way that brings no retry.
	}
	return err
}

// rescheduleTries bounds the attempts at one reschedule.
const rescheduleTries = 3

// writeReschedule repeats a write that loses to another, for as long as the claim is this node's.
// A later sync would not do: once the rest of its gang has gone, the claim only waits for them.
func (p *Provisioner) writeReschedule(ctx context.Context, c *state.Claim, reason names.Reason) (bool, error) {
	write := p.Writer.Reschedule
	if reason == names.NodeFailing {
		write = p.Writer.RescheduleFailed
	}
	for try := 1; ; try++ {
		rescheduled, err := write(ctx, c.Claim)
		if rescheduled || err != nil || try == rescheduleTries {
			return rescheduled, err
		}
		pvc, err := p.Local.Live.PVC(ctx, model.ClaimRef(c.Namespace, c.Name, c.UID))
		if pvc == nil {
			return false, err
		}
		c = state.ClaimOf(pvc)
		if !p.Local.Assigned(c) {
			return false, nil
		}
	}
}

func (p *Provisioner) sendToSource(ctx context.Context, c *state.Claim, at sourceElsewhere) error {
	sent, err := p.Writer.AssignToSource(ctx, c.Claim, at.source, at.node, nil)
	if !sent {
		return errors.Join(at, err)
	}
	return library.ErrDone
}

// syncOutage reschedules the node's claims once the driver has been away for the grace period.
func (p *Provisioner) syncOutage(ctx context.Context) (again time.Duration, errs error) {
	if p.Local.Driver.Up() {
		return 0, nil
	}
	again = loop.ResyncPeriod
	if left := p.Grace - p.Local.Driver.AwayFor(); left > 0 {
		return left, nil
	}
	p.Capacity.Withdraw(ctx)
	cause := fmt.Sprintf("The driver on node %s has not answered for %s.", p.Local.NodeName, p.Grace)
	for _, c := range p.Local.Claims.List() {
		if !p.Local.Assigned(c) || p.hasPV(c) {
			continue
		}
		// A driver that is too busy with this very claim to answer probes gets to finish.
		p.Journal.Idle(p.Local.Planner.Name(c.UID), func() {
			errs = errors.Join(errs, p.rescheduleClaim(ctx, c, names.DriverUnavailable, cause, p.repeatWarning(c.Class)))
		})
		again = time.Second
	}
	return again, errs
}
