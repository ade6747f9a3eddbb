package lease

import (
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"

	coordinationv1 "k8s.io/api/coordination/v1"
)

// A succession is what a coordinator inherits from the one before it.
type succession struct {
	// start is when this term began, and lastWrite when the one before was last known to be in touch.
	start, lastWrite time.Time
	// before is how long it and its own predecessors had been in touch by then.
	before time.Duration
}

// succeed starts a succession from the Lease as a predecessor left it. After an outage, nothing is inherited.
func succeed(l *lock, previous *coordinationv1.Lease) *succession {
	now, report := time.Now(), model.ReportOf(previous).Coordinator
	if _, gap := l.age(previous); report != nil && gap <= 2*l.duration()+2*time.Second {
		return &succession{start: now, lastWrite: now.Add(-gap), before: report.InTouch}
	}
	return &succession{start: now, lastWrite: now}
}

func (s *succession) inTouch() time.Duration { return s.before + time.Since(s.lastWrite) }

func (s *succession) watched(since time.Time) time.Duration {
	return min(time.Since(since), time.Since(s.start)) + min(max(s.lastWrite.Sub(since), 0), s.before)
}
