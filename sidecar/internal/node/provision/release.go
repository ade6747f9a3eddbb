package provision

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/local"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// turnAway undoes a gang whose culprit cannot be made here, and releases all of
// it: the scheduler does not notice if only a later claim of a pod is released.
func (p *Provisioner) turnAway(ctx context.Context, gang []*local.Claim, culprit *local.Claim, cause error) error {
	gang = slices.DeleteFunc(slices.Clone(gang), p.published)
	for _, member := range gang {
		record, open := p.recordOf(member)
		if !open {
			continue
		}
		// What cannot be deleted now stays in the journal until it can.
		if err := p.Journal.Abandon(ctx, record.Name()); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot undo a volume yet, will retry", "pvc", member.Key())
		}
	}

	advice := ""
	if class := p.Local.Class(culprit.Class); class != nil && errors.Is(cause, journal.ErrNoRoom) {
		p.Room.Refused(ctx, class.Name, largestIn(gang, class.Name))
		if !class.Immediate() && !class.NamesClassLabel() && !p.Room.Published(class) {
			advice = class.RepeatWarning()
		}
	}
	what := "this claim"
	if len(gang) > 1 {
		what = fmt.Sprintf("claim %s together with the other claims of its pod", culprit.Name)
	}
	for _, member := range gang {
		if err := p.release(ctx, member, names.ProvisioningFailed, fmt.Sprintf("Node %s cannot take %s: %v.", p.Local.NodeName, what, cause), advice); err != nil {
			return err
		}
	}
	return errSettled
}

// largestIn returns the size to stop advertising. The scheduler checks claims one
// by one, so ruling out the largest rules out the pod, and the fewest others.
func largestIn(gang []*local.Claim, class string) (size int64) {
	for _, c := range gang {
		if c.Class == class {
			size = max(size, c.Bytes)
		}
	}
	return size
}

func (p *Provisioner) release(ctx context.Context, c *local.Claim, reason names.Reason, cause, advice string) error {
	if latest := p.Local.Claims.Get(c.Key()); p.Local.Assigned(latest) && latest.UID == c.UID {
		c = latest // What was found holds for the claim, and not just for the version that we began with.
	}
	released, err := p.Writer.Release(ctx, c.Claim)
	switch {
	case released:
		p.Events.Warn(c.Subject(), reason, "%s The claim is released so that another node can be chosen.%s", cause, advice)
		if reason == names.DriverUnavailable {
			p.Metrics.Rescued(reason)
		}
	case err == nil:
		p.claims.AddAfter(c.Key(), time.Second) // It changed under us, perhaps in a way that brings no retry.
	}
	return err
}

// sendToSource does the coordinator's job where there is none.
func (p *Provisioner) sendToSource(ctx context.Context, c *local.Claim, at sourceElsewhere) error {
	moved, err := p.Writer.Move(ctx, c.Claim, at.source, at.node, nil)
	if !moved {
		return errors.Join(at, err)
	}
	return errSettled
}

// syncOutage releases the node's claims once the driver has been away for the grace period.
func (p *Provisioner) syncOutage(ctx context.Context) (again time.Duration, errs error) {
	if p.Local.Driver.Up() {
		return 0, nil
	}
	if left := p.Grace - p.Local.Driver.AwayFor(); left > 0 {
		return left, nil
	}
	p.Room.Withdraw(ctx)
	cause := fmt.Sprintf("The driver on node %s has not answered for %s.", p.Local.NodeName, p.Grace)
	for _, c := range p.Local.Claims.List() {
		if !p.Local.Assigned(c) || p.published(c) {
			continue
		}
		advice := ""
		if class := p.Local.Class(c.Class); class != nil && !class.Guarded() && !p.Room.Published(class) {
			advice = class.RepeatWarning()
		}
		// A driver that is too busy with this very claim to answer probes gets to finish.
		p.Journal.Idle(p.Local.Planner.Name(c.UID), func() {
			errs = errors.Join(errs, p.release(ctx, c, names.DriverUnavailable, cause, advice))
		})
		again = time.Second
	}
	return again, errs
}
