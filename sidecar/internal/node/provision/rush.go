package provision

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// A node that gets claims faster than this is in a rush, until it gets none
	// for a lull and Kubernetes has bound those that it got.
	calmEvery = 5 * time.Second
	calmBurst = 3
	lull      = 2 * time.Second
	// maxEventDelay bounds how long good news waits for a rush to pass.
	maxEventDelay = 30 * time.Second
)

// A rush is a burst of claims. The API server is its bottleneck, and the
// library's events would be half of what a node writes. So warnings go out at
// once, and the rest waits until the claims are bound. By then a claim's success
// has usually replaced the notice that its provisioning has begun.
type rush struct {
	api typedcorev1.EventsGetter
	// binding reports whether a PV of this node is waiting to be bound.
	binding func() bool
	calm    *rate.Limiter
	task    loop.Task

	mu    sync.Mutex
	until time.Time
	held  map[types.UID]*corev1.Event
}

func newRush(api typedcorev1.EventsGetter, binding func() bool) *rush {
	r := &rush{api: api, binding: binding, calm: rate.NewLimiter(rate.Every(calmEvery), calmBurst), held: map[types.UID]*corev1.Event{}}
	r.task = loop.NewTask(r.sync, loop.Options{})
	return r
}

// note counts an attempt at a claim.
func (r *rush) note() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.calm.Allow() {
		r.until = time.Now().Add(lull)
	}
}

// hold reports whether it has taken an event, to send it later.
func (r *rush) hold(event *corev1.Event) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	reason, claim := names.Reason(event.Reason), event.InvolvedObject.UID
	_, behind := r.held[claim]
	if (reason != names.Provisioning && reason != names.ProvisioningSucceeded) || (!behind && time.Now().After(r.until)) {
		return false
	}
	// A repeated attempt, which finds the PV made, must not displace the success.
	if !behind || reason == names.ProvisioningSucceeded {
		r.held[claim] = event
	}
	r.task.KickAfter(lull)
	return true
}

func (r *rush) sync(ctx context.Context) (time.Duration, error) {
	r.mu.Lock()
	arriving, waiting := time.Now().Before(r.until), len(r.held) > 0
	r.mu.Unlock()
	switch {
	case !waiting:
		return 0, nil
	case arriving || r.binding():
		return lull, r.send(ctx, maxEventDelay-lull)
	}
	return 0, r.send(ctx, 0)
}

// send sends the events that have waited at least so long.
func (r *rush) send(ctx context.Context, age time.Duration) error {
	for event := r.take(age); event != nil; event = r.take(age) {
		_, err := r.api.Events(event.Namespace).Create(ctx, event, metav1.CreateOptions{})
		// As in client-go, the API server's answer is final and only the lack of one is retried.
		if err != nil && !errors.As(err, new(*apierrors.StatusError)) {
			r.putBack(event)
			return fmt.Errorf("send an event: %w", err)
		}
	}
	return nil
}

func (r *rush) take(age time.Duration) *corev1.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	for claim, event := range r.held {
		if time.Since(event.LastTimestamp.Time) >= age {
			delete(r.held, claim)
			return event
		}
	}
	return nil
}

func (r *rush) putBack(event *corev1.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if claim := event.InvolvedObject.UID; r.held[claim] == nil {
		r.held[claim] = event
	}
}

// yieldingEvents passes the library's new events through a rush.
type yieldingEvents struct {
	typedcorev1.EventInterface
	rush *rush
}

func (e yieldingEvents) CreateWithEventNamespace(event *corev1.Event) (*corev1.Event, error) {
	if e.rush.hold(event) {
		return event, nil
	}
	return e.CreateWithEventNamespaceWithContext(context.Background(), event)
}
