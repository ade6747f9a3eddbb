package library

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// A node is in a burst while it gets more than calmBurst claims at once, or more than one each calmEvery.
	calmEvery = 5 * time.Second
	calmBurst = 3
	// An event that is held waits until the node has had no work for lull, but no longer than maxHold.
	lull    = time.Second
	maxHold = 30 * time.Second
)

// An eventHolder keeps the library's good news out of the way in a burst, where it would be half of a node's
// writes. It sends each claim's last event once the claims are bound. Warnings are never held.
type eventHolder struct {
	api typedcorev1.EventsGetter
	// busy reports whether any of the node's claims is still pending. Only flush calls it.
	busy  func() bool
	calm  *rate.Limiter
	held  loop.Map[types.UID, *corev1.Event]
	last  atomic.Pointer[time.Time]
	flush loop.Task
}

func newEventHolder(api typedcorev1.EventsGetter, busy func() bool) *eventHolder {
	h := &eventHolder{api: api, busy: busy, calm: rate.NewLimiter(rate.Every(calmEvery), calmBurst)}
	h.last.Store(&time.Time{})
	h.flush = loop.NewTask(h.sendDue, loop.Options{})
	return h
}

func (h *eventHolder) sendDue(ctx context.Context) (time.Duration, error) {
	if h.busy() || time.Since(*h.last.Load()) < lull {
		return h.send(ctx, maxHold), nil
	}
	return h.send(ctx, 0), nil
}

// Run sends what is held until ctx ends, and then the rest.
func (h *eventHolder) Run(ctx context.Context) {
	h.flush.Run(ctx)
	// The library never stops its event broadcaster, which keeps this holder in memory. The node's caches must not stay with it.
	h.busy = nil

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	h.send(ctx, 0)
}

// hold reports whether it has taken an event, to send it later.
func (h *eventHolder) hold(event *corev1.Event) bool {
	claim := event.InvolvedObject.UID
	_, behind := h.held.Get(claim)
	switch names.Reason(event.Reason) {
	case names.Provisioning:
		if behind {
			return true // A repeated attempt must not displace the success.
		}
		if calm := h.calm.Allow(); calm {
			return false
		}
	case names.ProvisioningSucceeded:
		if !behind {
			return false
		}
	default:
		return false
	}
	h.held.Set(claim, event)
	h.last.Store(new(time.Now()))
	h.flush.KickAfter(lull)
	return true
}

// send sends the events that are at least so old, and returns when to look at the rest.
func (h *eventHolder) send(ctx context.Context, age time.Duration) (again time.Duration) {
	for claim, event := range h.held.Clone() {
		if time.Since(event.LastTimestamp.Time) < age {
			again = lull
		} else if event, held := h.held.Take(claim); held {
			if _, err := h.api.Events(event.Namespace).Create(ctx, event, metav1.CreateOptions{}); err != nil {
				klog.FromContext(ctx).V(2).Info("Cannot send an event", "reason", event.Reason, "err", err)
			}
		}
	}
	return again
}

// holdingEvents passes the library's new events through a holder.
type holdingEvents struct {
	typedcorev1.EventInterface
	holder *eventHolder
}

func (e holdingEvents) CreateWithEventNamespace(event *corev1.Event) (*corev1.Event, error) {
	if held := e.holder.hold(event); held {
		return event, nil
	}
	return e.CreateWithEventNamespaceWithContext(context.Background(), event)
}
