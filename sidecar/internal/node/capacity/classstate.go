package capacity

import (
	"cmp"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

const (
	firstBackoff = time.Minute
	// A pool with less than minUseful left counts as empty. File systems seldom
	// report none at all, even when they can take no more.
	minUseful = 1 << 20
	// emptyHoldDown is how long a pool must stay empty before its label goes.
	emptyHoldDown = 5 * time.Second
)

// A sample is one attempt to measure a class.
type sample struct {
	space model.FreeSpace
	// failingSince is set if the attempt failed.
	failingSince time.Time
	// refused is the size that the driver has just had no capacity for, or zero.
	refused int64
	// tracked says that whoever places claims reads the advertised space.
	tracked bool
	// backingOff says that the node does not offer the class at all.
	backingOff bool
}

// A classState is what is known of one class. Its methods are pure.
type classState struct {
	space        model.FreeSpace
	failingSince time.Time
	emptySince   time.Time
	// announced is the limit as of the last urgent measurement.
	announced int64

	// refusedSize, unless zero, is a size that was refused. It holds until backoffEnd: the
	// scheduler remembers no failures, so nothing else keeps it from choosing the node again.
	refusedSize int64
	// unread says that the refused claim came without regard to the advertised space.
	unread     bool
	backingOff bool
	backoff    time.Duration
	backoffEnd time.Time

	// hasCapacity says whether the class label should be set, once that is decided.
	hasCapacity, decided bool
}

// advertised returns the driver's figures, lowered to below the refused size.
func (r classState) advertised() model.FreeSpace {
	if r.backingOff {
		return model.FreeSpace{Free: new(int64(0))}
	}
	if r.refusedSize == 0 {
		return r.space
	}
	lower := func(limit *int64) *int64 {
		if limit == nil {
			return nil
		}
		return new(min(*limit, r.refusedSize-1))
	}
	if _, known := r.space.Limit(); !known {
		return model.FreeSpace{Largest: new(r.refusedSize - 1)}
	}
	return model.FreeSpace{Free: lower(r.space.Free), Largest: lower(r.space.Largest)}
}

// isNews reports whether the coordinator should hear of the limit before the next
// heartbeat. It counts what it places itself, so a small drop can wait.
func (r classState) isNews() bool {
	limit, _ := r.space.Limit()
	return limit > r.announced || limit < r.announced-r.announced/8
}

func (r classState) uncapped() classState {
	r.refusedSize = 0
	r.unread = false
	return r
}

func (r classState) after(s sample, now time.Time, grace time.Duration) classState {
	if s.failingSince.IsZero() {
		r.space = s.space
		r.failingSince = time.Time{}
	} else {
		r.failingSince = cmp.Or(r.failingSince, s.failingSince)
		if now.Sub(r.failingSince) >= grace {
			r.space = model.FreeSpace{Free: new(int64(0))}
		}
	}
	if !now.Before(r.backoffEnd) {
		r = r.uncapped()
	}
	// A figure that already rules the size out needs no lowering, if anyone reads it.
	limit, known := r.space.Limit()
	ruledOut := known && limit < s.refused && s.tracked
	if s.refused > 0 && !ruledOut {
		r = r.capped(s.refused, now)
		r.unread = r.unread || !s.tracked
	}
	r.backingOff = s.backingOff
	return r.labelled(now)
}

func (r classState) capped(size int64, now time.Time) classState {
	if r.refusedSize != 0 {
		r.refusedSize = min(r.refusedSize, size) // One incident, however many claims it turns away.
		return r
	}
	r.backoff = state.NextBackoff(firstBackoff, r.backoff, now.Sub(r.backoffEnd))
	r.refusedSize = size
	r.backoffEnd = now.Add(r.backoff)
	return r
}

func (r classState) labelled(now time.Time) classState {
	limit, known := r.space.Limit()
	if known && limit < minUseful {
		r.emptySince = cmp.Or(r.emptySince, now)
	} else {
		r.emptySince = time.Time{}
	}
	switch {
	case r.backingOff, r.unread: // The label may be all that the scheduler reads.
		r.hasCapacity = false
	case !r.emptySince.IsZero():
		r.hasCapacity = r.hasCapacity && now.Sub(r.emptySince) < emptyHoldDown
	case known || r.failingSince.IsZero():
		r.hasCapacity = true
	default:
		return r // The driver has given no figure yet.
	}
	r.decided = true
	return r
}

// nextLook returns when time alone could change the state.
func (r classState) nextLook(now time.Time, poll, grace time.Duration) time.Duration {
	wait := poll
	if r.refusedSize != 0 {
		wait = min(wait, r.backoffEnd.Sub(now))
	}
	if r.hasCapacity && !r.emptySince.IsZero() {
		wait = min(wait, r.emptySince.Add(emptyHoldDown).Sub(now))
	}
	if !r.failingSince.IsZero() {
		// Soon at first, and less often once the failure has lasted.
		wait = min(wait, max(failureRetry, now.Sub(r.failingSince)-grace))
	}
	return max(wait, time.Millisecond)
}
