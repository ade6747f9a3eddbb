// Package capacity measures a node's capacity in each class, and publishes it for the scheduler.
package capacity

import (
	"context"
	"errors"
	"maps"
	"math"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

const (
	// Changes in quick succession share a refresh, which costs a write per class.
	refreshDelay = 20 * time.Millisecond
	refreshEvery = 6 * time.Second
	refreshBurst = 2

	failureRetry = 2 * time.Second
)

// PollerOptions are a Poller's dependencies.
type PollerOptions struct {
	Local   *state.View
	Poll    time.Duration
	Workers int
	Reserve Reserve
	// Grace is how long the last figure stands when the driver gives no new one.
	Grace time.Duration
	// ForLate and ForImmediate say for which kinds of class the scheduler is sent the capacity.
	ForLate, ForImmediate bool
}

// A Poller knows what the node should advertise for each of its driver's classes.
type Poller struct {
	PollerOptions
	classes *loop.Loop[string]
	refresh loop.Task
	pace    *rate.Limiter

	locks     loop.Locks
	states    loop.Map[string, classState]
	listeners []func(class string, urgent bool)
}

// NewPoller returns a poller.
func NewPoller(o PollerOptions) *Poller {
	m := &Poller{PollerOptions: o, pace: rate.NewLimiter(rate.Every(refreshEvery), refreshBurst)}
	m.classes = loop.New(m.sync, loop.Options{Workers: o.Workers})
	m.refresh = loop.Task{Loop: loop.New(m.pacedRefresh, loop.Options{})}
	o.Local.OnOwnClass(m.classes.Add)
	o.Local.Driver.OnChange(m.queueAll)
	o.Local.Backoff.OnChange(m.queueAll)
	return m
}

// OnMeasured has listen called after each measurement. It is urgent if others
// place claims by it. listen must not block. Call OnMeasured before Run.
func (m *Poller) OnMeasured(listen func(class string, urgent bool)) {
	m.listeners = append(m.listeners, listen)
}

// Run measures until ctx ends.
func (m *Poller) Run(ctx context.Context) { loop.All(ctx, m.classes.Run, m.refresh.Run) }

// Published reports whether the scheduler is sent a class's capacity.
func (m *Poller) Published(class *model.Class) bool {
	if class.Immediate() {
		return m.ForImmediate
	}
	return m.ForLate
}

// Space returns what to advertise for a class, and whether it has been measured yet.
func (m *Poller) Space(class string) (model.FreeSpace, bool) {
	r, measured := m.states.Get(class)
	return r.advertised(), measured
}

// HasCapacity reports whether a class's label should be set, and whether that is known yet.
func (m *Poller) HasCapacity(class string) (hasCapacity, known bool) {
	r, _ := m.states.Get(class)
	return r.hasCapacity, r.decided
}

// Spaces returns what to advertise for every class that has been measured.
func (m *Poller) Spaces() map[string]model.FreeSpace {
	spaces := map[string]model.FreeSpace{}
	for class, r := range m.states.Clone() {
		spaces[class] = r.advertised()
	}
	return spaces
}

// Changed has every class measured again soon, as classes may share a pool.
func (m *Poller) Changed() { m.refresh.KickAfter(refreshDelay) }

// Freed is Changed for a deleted volume, which may have ended the cause of a refusal.
func (m *Poller) Freed() {
	for _, class := range m.states.Keys() {
		m.states.Update(class, func(r classState, _ bool) classState { return r.uncapped() })
	}
	m.Changed()
}

// Available asks the driver what there is to offer in a class now. Its limits are nil if it does not say.
func (m *Poller) Available(ctx context.Context, class *model.Class) model.FreeSpace {
	return m.sample(ctx, class).space
}

// A refusal is a size that the driver has just had no capacity for. The zero value is none.
type refusal struct {
	size  int64
	again bool
}

func (m *Poller) queueAll() {
	for _, class := range m.Local.OwnClasses() {
		m.classes.Add(class.Name)
	}
}

func (m *Poller) pacedRefresh(context.Context, string) (time.Duration, error) {
	if allowed := m.pace.Allow(); !allowed {
		return time.Duration((1-m.pace.Tokens())*float64(refreshEvery)) + time.Millisecond, nil
	}
	m.queueAll()
	return 0, nil
}

func (m *Poller) sync(ctx context.Context, class string) (time.Duration, error) {
	return m.measure(ctx, class, refusal{}), nil
}

// measure updates a class's state, and returns when to do so again.
func (m *Poller) measure(ctx context.Context, name string, refused refusal) (again time.Duration) {
	defer m.locks.Lock(name)()
	class := m.Local.Class(name)
	urgent := true
	defer func() {
		for _, listen := range m.listeners {
			listen(name, urgent)
		}
	}()
	if class == nil {
		m.states.Delete(name)
		return 0
	}

	sample := m.sample(ctx, class)
	if ctx.Err() != nil {
		return 0
	}
	sample.refused = refused.size
	sample.tracked = (m.Published(class) && !refused.again) || class.Immediate()
	sample.backingOff = m.Local.Backoff.Cause(name) != ""
	r := m.states.Update(name, func(last classState, found bool) classState {
		next := last.after(sample, time.Now(), m.Grace)
		limitsChanged := next.refusedSize != last.refusedSize || next.backingOff != last.backingOff
		news := class.Immediate() && next.isNews()
		urgent = !found || limitsChanged || news
		if urgent {
			next.announced, _ = next.space.Limit()
		}
		return next
	})
	return r.nextLook(time.Now(), m.Poll, m.Grace)
}

func (m *Poller) sample(ctx context.Context, class *model.Class) sample {
	driver := m.Local.Driver
	switch {
	case !driver.Up():
		return sample{failingSince: time.Now().Add(-driver.AwayFor())}
	case !driver.Can.Capacity:
		return sample{}
	}
	asked := time.Now()
	capacity, err := driver.Client.Capacity(ctx, class.Parameters, driver.Segment)
	if err != nil && !errors.Is(err, csiclient.ErrNegativeCapacity) {
		if last, _ := m.states.Get(class.Name); last.failingSince.IsZero() && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "GetCapacity failed, will retry", "class", class.Name)
		}
		return sample{failingSince: asked}
	}
	return sample{space: m.Reserve.offer(capacity, m.used(class))}
}

// used sums the node's volumes in a class's pool. Classes with the same parameters are taken to share one.
func (m *Poller) used(class *model.Class) (bytes int64) {
	if m.Reserve.percent == 0 {
		return 0
	}
	for _, pv := range m.Local.Volumes.List() {
		if other := m.Local.Class(pv.Class); other != nil && maps.Equal(other.Parameters, class.Parameters) {
			bytes += min(model.Bytes(pv.Object.Spec.Capacity.Storage()), math.MaxInt64-bytes)
		}
	}
	return bytes
}
