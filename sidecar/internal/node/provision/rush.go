package provision

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// A node that gets claims faster than this is in a rush, until it gets none for a lull.
	calmEvery = 5 * time.Second
	calmBurst = 3
	lull      = 3 * time.Second
	// maxEventDelay bounds how long good news waits for a rush to pass.
	maxEventDelay = 15 * time.Second
)

// A rush is a burst of claims. The API server is its bottleneck, and the
// library's events would be half of what a node writes.
type rush struct {
	calm  *rate.Limiter
	until atomic.Pointer[time.Time]
	// stopping ends when the sidecar does, and no event may wait any longer.
	stopping context.Context
	end      context.CancelFunc
}

func newRush() *rush {
	r := &rush{calm: rate.NewLimiter(rate.Every(calmEvery), calmBurst)}
	r.until.Store(&time.Time{})
	r.stopping, r.end = context.WithCancel(context.Background())
	return r
}

// note counts an attempt at a claim.
func (r *rush) note() {
	if !r.calm.Allow() {
		r.until.Store(new(time.Now().Add(lull)))
	}
}

func (r *rush) left() time.Duration { return time.Until(*r.until.Load()) }

// yieldingEvents lets the writes that bind claims go ahead of those that tell of it.
type yieldingEvents struct {
	typedcorev1.EventInterface
	rush *rush
}

// CreateWithEventNamespace is called from the library's one event goroutine. In
// a rush it drops the notice that provisioning has begun, as the outcome always
// follows, and holds successes back.
func (e yieldingEvents) CreateWithEventNamespace(event *corev1.Event) (*corev1.Event, error) {
	switch names.Reason(event.Reason) {
	case names.Provisioning:
		if e.rush.left() > 0 || time.Since(event.FirstTimestamp.Time) > lull {
			return event, nil
		}
	case names.ProvisioningSucceeded:
		due := event.FirstTimestamp.Add(maxEventDelay)
		for e.rush.left() > 0 && time.Now().Before(due) && loop.Pause(e.rush.stopping, min(e.rush.left(), time.Until(due))) {
		}
	}
	return e.CreateWithEventNamespaceWithContext(context.Background(), event)
}
