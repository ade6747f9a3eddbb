package provision

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// maxTurns is how often a gang is tried again because others were in its way.
const maxTurns = 3

// createGang makes the volumes of c's gang, or returns the claim whose volume failed.
// If that was for lack of capacity, it has deleted the others.
//
// Gangs that are made side by side can each get some of their volumes and fill the
// pool between them, although some would fit whole. Those then take turns.
func (p *Provisioner) createGang(ctx context.Context, c *state.Claim, gang []*state.Claim) (*state.Claim, error) {
	failedClaim, contended, err := p.tryGang(ctx, c, gang)
	for turn := 0; contended && turn < maxTurns; turn++ {
		p.turns.Lock()
		failedClaim, contended, err = p.tryGang(ctx, c, gang)
		p.turns.Unlock()
	}
	return failedClaim, err
}

// tryGang is one attempt of createGang. It was contended if the space that it lacked may have been held by another gang.
func (p *Provisioner) tryGang(ctx context.Context, c *state.Claim, gang []*state.Claim) (failed *state.Claim, contended bool, err error) {
	undone := p.undone.Load()
	failed, err = p.createEach(ctx, c, gang)
	if !errors.Is(err, journal.ErrNoCapacity) {
		return failed, false, err
	}
	contended = p.othersUnderWay(gang) || p.undone.Load() != undone
	p.undo(ctx, gang)
	return failed, contended, err
}

func (p *Provisioner) createEach(ctx context.Context, c *state.Claim, gang []*state.Claim) (failedClaim *state.Claim, err error) {
	for _, member := range gang {
		if member != c && p.hasPV(member) {
			continue
		}
		err := p.create(ctx, member)
		siblingHasPV := member != c && errors.Is(err, journal.ErrPublished)
		if err == nil || siblingHasPV {
			continue
		}
		if errors.Is(err, journal.ErrNoCapacity) {
			return member, err
		}
		if full := p.outOfSpace(ctx, member, gang, err); full {
			return member, fmt.Errorf("%w: %w", journal.ErrNoCapacity, err)
		}
		return member, err
	}
	return nil, nil
}

// othersUnderWay reports whether another gang holds space that it may yet give back.
func (p *Provisioner) othersUnderWay(gang []*state.Claim) bool {
	return slices.ContainsFunc(p.Journal.Unfinished(), func(record journal.Entry) bool {
		c := p.Local.ClaimFor(record.Name())
		if c == nil || len(c.Gang) == 0 || record.Sent {
			return false
		}
		return !slices.ContainsFunc(gang, func(member *state.Claim) bool { return member.UID == c.UID })
	})
}

// undo deletes the volumes of a gang that have no PV.
func (p *Provisioner) undo(ctx context.Context, gang []*state.Claim) {
	for _, member := range gang {
		record, open := p.recordOf(member)
		if !open || p.hasPV(member) {
			continue
		}
		p.undone.Add(1)
		// What cannot be deleted now stays in the journal until it can.
		if err := p.Journal.Abandon(ctx, record.Name()); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot undo a volume yet, will retry", "pvc", member.Key())
		}
	}
}
