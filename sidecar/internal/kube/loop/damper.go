package loop

import (
	"errors"
	"time"

	utilcache "k8s.io/apimachinery/pkg/util/cache"
)

// Later is the error of a step that was put off for that long. A Loop waits it out, and logs nothing.
type Later time.Duration

func (l Later) Error() string { return "put off for " + time.Duration(l).String() }

// Postponed returns how long err puts a step off, or zero if it is no Later.
func Postponed(err error) time.Duration {
	later, _ := errors.AsType[Later](err)
	return time.Duration(later)
}

// A Damper slows down a step that keeps coming back. A loop's own backoff cannot do that, as each
// watch event cuts it short, and the write of whoever undoes ours is such an event.
type Damper struct {
	free    int
	longest time.Duration
	counts  *utilcache.Expiring
}

type tally struct {
	times int
	next  time.Time
}

// NewDamper returns a damper that lets a step through so many times. After that it waits a second,
// doubling up to longest. It forgets a step that has not come for twice that.
func NewDamper(free int, longest time.Duration) *Damper {
	return &Damper{free: free, longest: longest, counts: utilcache.NewExpiring()}
}

// Check returns a Later if the step has to wait.
func (d *Damper) Check(step any) error {
	if left := time.Until(d.tally(step).next); left > 0 {
		return Later(left)
	}
	return nil
}

// Count notes that the step was taken.
func (d *Damper) Count(step any) {
	t := d.tally(step)
	t.times++
	if t.times >= d.free {
		t.next = time.Now().Add(min(time.Second<<min(t.times-d.free, 16), d.longest))
	}
	d.counts.Set(step, t, 2*d.longest)
}

// Forget makes the step free again.
func (d *Damper) Forget(step any) { d.counts.Delete(step) }

func (d *Damper) tally(step any) tally {
	stored, _ := d.counts.Get(step)
	t, _ := stored.(tally)
	return t
}
