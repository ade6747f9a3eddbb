package lease

import (
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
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
	now := time.Now()
	report := model.ReportOf(previous).Coordinator
	if _, gap := l.age(previous); report != nil && gap <= 2*l.duration()+2*time.Second {
		return &succession{start: now, lastWrite: now.Add(-gap), before: report.InTouch}
	}
	return &succession{start: now, lastWrite: now}
}

func (s *succession) inTouch() time.Duration { return s.before + time.Since(s.lastWrite) }

func (s *succession) watched(since time.Time) time.Duration {
	byUs := min(time.Since(since), time.Since(s.start))
	byPredecessors := min(max(s.lastWrite.Sub(since), 0), s.before)
	return byUs + byPredecessors
}
