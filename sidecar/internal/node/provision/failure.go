package provision

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

const (
	// briefBackoff outlasts the scheduler's longest backoff.
	briefBackoff = 15 * time.Second
	// diskRecheck is the pace at which a journal that could not be written is tried.
	diskRecheck = 2 * time.Second
)

// failed decides what follows when the volume of failedClaim, in c's gang, was not made.
func (p *Provisioner) failed(ctx context.Context, c, failedClaim *state.Claim, gang []*state.Claim, err error) error {
	if errors.Is(err, journal.ErrCleanup) {
		p.warnCleanupFailed(failedClaim.Subject(), err)
	}
	var elsewhere sourceElsewhere
	switch {
	case errors.Is(err, journal.ErrNoCapacity):
		return p.rescheduleFull(ctx, gang, failedClaim, err)
	case errors.Is(err, errNotAllowed):
		return p.reschedule(ctx, gang, failedClaim, names.ProvisioningFailed, err, "")
	case errors.As(err, &elsewhere) && p.FollowSources:
		return p.sendToSource(ctx, failedClaim, elsewhere)
	case errors.Is(err, journal.ErrUnwanted), errors.Is(err, journal.ErrPublished):
		p.records.Add(p.Local.Planner.Name(failedClaim.UID))
		if failedClaim != c {
			p.claims.AddAfter(c.Key(), gangRecheck)
		}
		return err
	case csiclient.OutcomeOf(err) == csiclient.Invalid && csiclient.SymptomOf(err) == csiclient.BadRequest:
		p.backoffUntil.Set(c.UID, time.Now().Add(p.RetryMax))
		p.claims.AddAfter(c.Key(), p.RetryMax)
	default:
		if gaveUp := p.giveUp(ctx, c, failedClaim, err); gaveUp {
			return p.reschedule(ctx, gang, failedClaim, names.NodeFailing, err, p.repeatWarning(failedClaim.Class))
		}
	}
	if failedClaim != c {
		return fmt.Errorf("waiting for the volume of claim %s, which the same pod mounts: %w", failedClaim.Name, err)
	}
	return err
}

// outOfSpace measures again after a final error, and reports whether what is left of
// the gang no longer fits. Few drivers answer a full disk with ResourceExhausted.
func (p *Provisioner) outOfSpace(ctx context.Context, failedClaim *state.Claim, gang []*state.Claim, err error) bool {
	class := p.Local.Class(failedClaim.Class)
	failed, fromDriver := errors.AsType[journal.CreateError](err)
	if !fromDriver || !failed.Final() || class == nil {
		return false
	}
	space := p.Capacity.Available(ctx, class)
	limit, known := space.Limit()
	if !known {
		return csiclient.SymptomOf(err) == csiclient.WrongSize
	}
	left := *space.Free
	for _, member := range gang {
		if record, _ := p.recordOf(member); member.Class == class.Name && !record.Made && !p.hasPV(member) {
			left -= member.Bytes
			if left < 0 {
				return true
			}
		}
	}
	return failedClaim.Bytes > limit
}

// giveUp reports whether failedClaim should go to another node. If so, it has already
// withdrawn whatever would bring the claim straight back.
func (p *Provisioner) giveUp(ctx context.Context, c, failedClaim *state.Claim, err error) bool {
	f := failure{
		err:        err,
		node:       p.Local.NodeName,
		failedOn:   failedClaim.FailedOn,
		filled:     failedClaim.Source != nil || failedClaim.Object.Annotations[names.Staging] != "",
		backingOff: p.Local.Backoff.Cause(failedClaim.Class) != "",
	}
	if !f.mayBeTheNodes() {
		p.failing.Delete(failedClaim.UID)
		return false
	}
	f.lasted = -p.failing.Left(failedClaim.UID, 0)
	f.classWorks = p.madeWithin(failedClaim.Class, f.lasted)

	switch f.remedy(p.Grace) {
	case retry:
		return false
	case wait:
		p.claims.AddAfter(c.Key(), f.patience(p.Grace)-f.lasted)
		return false
	case brieflyBackOff:
		p.startBackoff(ctx, failedClaim.Class, f, true)
	case backOff:
		p.startBackoff(ctx, p.scopeOf(f, failedClaim.Class), f, false)
	case reschedule:
	}
	return true
}

func (p *Provisioner) madeWithin(class string, period time.Duration) bool {
	last, _ := p.lastMade.Get(class)
	return time.Since(last) < period
}

// scopeOf returns what to withdraw: the class that failed, or state.AllClasses.
func (p *Provisioner) scopeOf(f failure, name string) string {
	var e classEvidence
	for _, class := range p.Local.OwnClasses() {
		if class.Name == name {
			e.steerable = p.steerable(class)
		} else {
			e.others = true
			e.othersWork = e.othersWork || p.madeWithin(class.Name, f.lasted)
		}
	}
	for _, pv := range p.Local.Volumes.List() {
		if pv.Class == name {
			e.hasVolumes = true
		} else {
			e.othersHaveVolumes = true
		}
	}
	if e.blamesClass() && !f.unwritable() {
		return name
	}
	return state.AllClasses
}

// steerable reports whether withdrawing a class's capacity and label keeps its claims away.
func (p *Provisioner) steerable(class *model.Class) bool {
	return class.Immediate() || class.NamesClassLabel() || p.Capacity.Published(class)
}

// A backoffTerm is the latest backoff of a class or of the node.
type backoffTerm struct {
	length time.Duration
	end    time.Time
	// unwritable terms end when the journal can be written, and not by time.
	unwritable bool
}

func (p *Provisioner) startBackoff(ctx context.Context, scope string, f failure, brief bool) {
	var started bool
	term := p.terms.Update(scope, func(last backoffTerm, _ bool) backoffTerm {
		started = time.Now().After(last.end)
		if !started {
			return last // Several claims can run out of patience at once.
		}
		if brief {
			return backoffTerm{length: last.length, end: time.Now().Add(briefBackoff)}
		}
		length := state.NextBackoff(max(2*p.Grace, briefBackoff), last.length, time.Since(last.end))
		return backoffTerm{length: length, end: time.Now().Add(length), unwritable: f.unwritable()}
	})
	p.Local.Backoff.Set(scope, fmt.Sprintf("%.300s", f.err))
	p.Capacity.Withdraw(ctx)
	p.backoffs.Add(scope)
	if !started || brief {
		return
	}
	what := "claims"
	if scope != state.AllClasses {
		what = "claims of class " + scope
	}
	until := "for " + term.length.String()
	if term.unwritable {
		until = "until it can write again"
	}
	p.warnBackingOff(f.patience(p.Grace), f.err, what, until)
	p.retryClaims() // Each gets one more attempt, and is rescheduled if that fails.
}

// syncBackoff ends a backoff when its time is up.
func (p *Provisioner) syncBackoff(ctx context.Context, scope string) (time.Duration, error) {
	term, _ := p.terms.Get(scope)
	if term.unwritable {
		if err := p.CheckDisk(); err != nil {
			return diskRecheck, nil
		}
	} else if left := time.Until(term.end); left > 0 {
		return left, nil
	}
	p.endBackoff(ctx, scope)
	return 0, nil
}

func (p *Provisioner) endBackoff(ctx context.Context, scope string) {
	if p.Local.Backoff.Causes()[scope] == "" {
		return
	}
	klog.FromContext(ctx).Info("Taking claims again", "class", scope)
	p.terms.Update(scope, func(term backoffTerm, _ bool) backoffTerm { return backoffTerm{length: term.length, end: time.Now()} })
	p.Local.Backoff.Set(scope, "")
}

// made notes that the driver has made a volume, which shows that its class works here.
func (p *Provisioner) made(ctx context.Context, c *state.Claim) {
	p.failing.Delete(c.UID)
	p.lastMade.Set(c.Class, time.Now())
	for _, scope := range []string{c.Class, state.AllClasses} {
		p.endBackoff(ctx, scope)
		p.terms.Delete(scope)
	}
	p.Capacity.Changed()
}
