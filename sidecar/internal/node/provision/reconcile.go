package provision

import (
	"context"
	"errors"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// reconcileEvery is the longest that an open record goes without attention.
const reconcileEvery = 4 * time.Second

// A cleanup is the backoff of a record that could not be reconciled. The driver's
// return does not cut it short, as the repeated request may be what crashes it.
type cleanup struct {
	delay time.Duration
	next  time.Time
}

const (
	minCleanupDelay = 500 * time.Millisecond
	maxCleanupDelay = 5 * time.Minute
)

func (p *Provisioner) reconcileAll() {
	for _, record := range p.Journal.Unfinished() {
		p.records.Add(record.Name())
	}
}

func (p *Provisioner) recordChanged(record journal.Record) {
	p.records.AddAfter(record.Name(), reconcileEvery)
	p.volumes.Add(record.Name())
}

// syncRecord sees to a record that has outlived the attempt that opened it.
func (p *Provisioner) syncRecord(ctx context.Context, name string) (time.Duration, error) {
	record, open := p.Journal.Get(name)
	if !open || record.State == journal.Copy {
		p.cleanups.Delete(name)
		return 0, nil
	}
	last, _ := p.cleanups.Get(name)
	if left := time.Until(last.next); left > 0 {
		return left, nil
	}
	if !p.Local.Driver.Up() {
		return reconcileEvery, nil
	}
	c := p.Local.ClaimFor(name)
	wanted := p.Local.Assigned(c) && !record.Sent && record.State != journal.Discarding
	if wanted && record.Made {
		return reconcileEvery, nil // It waits for its gang, which may be large, and reading its claim would change nothing.
	}
	if wanted {
		// The outcome of a create is in doubt; it is repeated whatever the backoff.
		p.Journal.Idle(name, func() { p.claims.Add(c.Key()) })
	}
	if record.Sent && p.Local.Node() == nil {
		return reconcileEvery, nil // Reconciling might write a PV for a node that does not exist.
	}

	result, err := p.Journal.Reconcile(ctx, name)
	if errors.Is(err, journal.ErrCleanup) {
		longest := max(reconcileEvery, min(p.RetryMax, maxCleanupDelay))
		delay := min(max(2*last.delay, minCleanupDelay), longest)
		p.cleanups.Set(name, cleanup{delay, time.Now().Add(delay)})
		p.warnCleanupFailed(claimOf(record.Record), err)
		if !p.Local.Assigned(c) {
			p.warnLeftOver(record.Record, err)
		}
		return delay, nil
	}
	if err != nil || result == journal.StillOpen {
		return reconcileEvery, err
	}
	p.cleanups.Delete(name)
	p.concluded(record.Record, result)
	if p.Local.Assigned(c) && result == journal.Discarded {
		p.claims.Add(c.Key())
	}
	return 0, nil
}

// concluded reports what became of a record.
func (p *Provisioner) concluded(record journal.Record, result journal.Result) {
	switch result {
	case journal.Discarded:
		p.Capacity.Changed()
	case journal.Kept:
		p.warnKept(record)
	case journal.StillOpen, journal.Published:
	}
}

func claimOf(record journal.Record) events.Subject {
	return model.ClaimRef(record.Claim().Namespace, record.Claim().Name, record.Claim().UID)
}
