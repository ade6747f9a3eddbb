package lease

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	typed "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/apiconn"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// spread is the longest that a candidate waits before taking a vacant Lease,
	// so that most see the winner and send nothing.
	spread = time.Second
	// standbyFirst is the standby's head start for the coordinator's Lease.
	standbyFirst = 2 * time.Second
)

// NodeIdentity is the identity under which a node's sidecar holds a Lease. It
// lets a restarted sidecar know its own.
func NodeIdentity(node string) string { return "node/" + node }

// NodeOf returns the node behind an identity, or "" if that is no sidecar's.
func NodeOf(identity string) string {
	if node, isNode := strings.CutPrefix(identity, NodeIdentity("")); isNode {
		return node
	}
	return ""
}

// ElectionOptions are an Election's dependencies.
type ElectionOptions struct {
	// Leases serves writes, and Watch the long-lived watches.
	Leases, Watch typed.LeaseInterface
	Clock         *apiconn.Clock
	Driver        string
	Identity      string
	// Interval is the heartbeat interval, which sets the pace here too.
	Interval time.Duration
	// Report goes on the Leases, for the status and explain commands. ListSpread is added to it, for the sidecars.
	Report     model.Report
	ListSpread func() time.Duration
	// Work runs for one term, until its context ends. promoted is closed once this process is the
	// coordinator, and until then it is the standby. By returning an error, Work resigns.
	// If it is nil, the process only observes.
	Work func(ctx context.Context, promoted <-chan struct{}) error
}

// An Election picks one coordinator and one standby per driver. Unlike client-go's,
// it has candidates watch the Leases and not poll them, as every node is one.
type Election struct {
	ElectionOptions
	coordinator, standby *lock
	changed              chan struct{}
	takeOver             atomic.Bool
	succession           atomic.Pointer[succession]
	// led holds, by node, when its sidecar last wrote the coordinator's Lease.
	led *utilcache.Expiring
}

// NewElection returns an election.
func NewElection(o ElectionOptions) *Election {
	e := &Election{ElectionOptions: o, changed: make(chan struct{}, 1), led: utilcache.NewExpiring()}
	e.succession.Store(&succession{})
	// By default the coordinator renews every 12s, and is replaced after 17s. The standby
	// renews every 30s: it also sends heartbeats, and nothing waits for its replacement.
	e.coordinator = newLock(&e.ElectionOptions, names.CoordinatorLease(o.Driver), o.Interval*4/5, e.coordinatorReport)
	e.standby = newLock(&e.ElectionOptions, names.StandbyLease(o.Driver), 2*o.Interval, func() model.Report { return o.Report })
	e.standby.records.OnEach(func(*observedRecord) { e.wake() })
	e.coordinator.records.OnEach(func(seen *observedRecord) {
		e.led.Set(cmp.Or(NodeOf(seen.holder), seen.report.Node), seen.written, 10*e.coordinator.duration())
		e.wake()
	})
	return e
}

func (e *Election) wake() {
	select {
	case e.changed <- struct{}{}:
	default:
	}
}

func (e *Election) coordinatorReport() model.Report {
	report := e.Report
	report.Coordinator = &model.CoordinatorReport{Node: NodeOf(e.Identity), InTouch: e.succession.Load().inTouch(), ListSpread: e.ListSpread()}
	return report
}

// Duration returns how long the coordinator's Lease lasts.
func (e *Election) Duration() time.Duration { return e.coordinator.duration() }

// Leading reports whether this process is the coordinator, and has been in touch with
// the API server within the Lease's duration. A term ends at the first longer gap.
func (e *Election) Leading() bool { return e.coordinator.ours() }

// StandingBy reports whether this process is the standby.
func (e *Election) StandingBy() bool { return e.standby.ours() }

// Held reports whether, as far as this process can see, there is a coordinator.
func (e *Election) Held() bool { return e.Leading() || e.coordinator.vacantIn() > 0 }

// Holder returns the identity on the coordinator's Lease.
func (e *Election) Holder() string { return e.coordinator.seen().holder }

// HasStandby reports whether a candidate sees another process standing by.
func (e *Election) HasStandby() bool { return e.standby.vacantIn() > 0 }

// Refusal returns why the API server refused our last write of the coordinator's Lease, or nil.
func (e *Election) Refusal() error { return ptr.Deref(e.coordinator.refusal.Load(), nil) }

// Spread returns the time over which the last coordinator asked for lists to be spread.
func (e *Election) Spread() time.Duration { return e.coordinator.seen().report.ListSpread }

// LastLed returns when a node's sidecar last wrote the coordinator's Lease, which
// stands in for its heartbeat. It is zero if that was long ago, or never.
func (e *Election) LastLed(node string) time.Time {
	stored, _ := e.led.Get(node)
	at, _ := stored.(time.Time)
	return at
}

// Watched returns how much of the time since a moment we or our predecessors have been in touch with
// the API server. Only that part of a node's silence counts, or an outage would look like dead nodes.
func (e *Election) Watched(since time.Time) time.Duration { return e.succession.Load().watched(since) }

// TakeOver has the standby take the coordinator's Lease, although that has not expired.
func (e *Election) TakeOver() {
	e.takeOver.Store(true)
	e.wake()
}

// Run takes part until ctx ends, and hands over whichever Lease it holds then.
func (e *Election) Run(ctx context.Context) {
	if e.Work == nil {
		e.coordinator.records.Run(ctx)
		return
	}
	records := cache.Set{e.coordinator.records, e.standby.records}
	loop.All(ctx, records.Run, func(ctx context.Context) {
		records.WaitSynced(ctx)
		e.stand(ctx)
	})
}

// stand campaigns and serves, one term after another, until ctx ends.
func (e *Election) stand(ctx context.Context) {
	if e.coordinator.seen().holder == e.Identity && e.HasStandby() {
		e.handOver(ctx, e.coordinator, nil) // We have restarted, and the standby's caches are full.
	}
	resignations := loop.NewDamper(0, 8*e.Duration())
	for {
		won := e.campaign(ctx, false)
		if won == nil {
			return
		}
		pause := retryPause
		if resigned := e.serve(ctx, won); resigned {
			resignations.Count(nil)
			pause = e.Duration() + loop.Postponed(resignations.Check(nil)) // Others get their turn first.
		}
		loop.Pause(ctx, pause)
	}
}

// nextVacancy returns the Lease that we may try for next, and how long to wait for it.
func (e *Election) nextVacancy(standingBy bool) (*lock, time.Duration) {
	coordinator, standby := e.coordinator.vacantIn(), e.standby.vacantIn()
	switch {
	case standingBy && e.takeOver.Load():
		return e.coordinator, 0
	case standingBy:
		return e.coordinator, coordinator
	case e.coordinator.seen().holder == e.Identity && standby == 0:
		return e.coordinator, 0
	case coordinator > standby:
		return e.standby, standby + rand.N(spread)
	case standby > 0:
		return e.coordinator, coordinator + standbyFirst + rand.N(spread)
	}
	return e.coordinator, rand.N(spread)
}

// campaign returns the Lease that it has won, or nil if ctx ends.
func (e *Election) campaign(ctx context.Context, standingBy bool) *lock {
	for pause := retryPause; ctx.Err() == nil; {
		l, wait := e.nextVacancy(standingBy)
		select {
		case <-ctx.Done():
			continue
		case <-e.changed:
			continue
		case <-time.After(wait):
		}
		force := false
		if standingBy {
			force = e.takeOver.Swap(false)
		}
		err := l.acquire(ctx, force, func(previous *coordinationv1.Lease) {
			if l == e.coordinator {
				e.succession.Store(succeed(l, previous))
			}
		})
		if err == nil {
			return l
		}
		if !errors.Is(err, errLost) && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot stand for election, will retry")
		}
		loop.Pause(ctx, pause)
		if client.Rejected(err) {
			pause = min(2*pause, e.Interval)
		}
	}
	return nil
}

// serve runs one term, and reports whether Work ended it.
func (e *Election) serve(ctx context.Context, l *lock) (resigned bool) {
	term, end := context.WithCancelCause(ctx)
	promoted := make(chan struct{})
	var resignation error
	loop.All(term, func(term context.Context) {
		resignation = e.Work(term, promoted)
		end(resignation)
	}, func(term context.Context) {
		if l == e.standby {
			if err := e.standBy(term); err != nil {
				end(err)
				return
			}
			l = e.coordinator
		}
		klog.FromContext(ctx).Info("Became the coordinator")
		close(promoted)
		end(l.keep(term))
	})
	if ctx.Err() == nil {
		klog.FromContext(ctx).Error(context.Cause(term), "No longer the coordinator or the standby")
	}
	if ctx.Err() != nil || resignation != nil {
		e.handOver(ctx, l, resignation)
	}
	return resignation != nil
}

// standBy keeps the standby's Lease until it has exchanged it for the coordinator's. Otherwise it returns why not.
func (e *Election) standBy(ctx context.Context) (lost error) {
	klog.FromContext(ctx).Info("Became the standby")
	e.takeOver.Store(false)
	var won *lock
	standing, stop := context.WithCancel(ctx)
	loop.All(standing, func(ctx context.Context) {
		defer stop()
		lost = e.standby.keep(ctx)
	}, func(ctx context.Context) {
		defer stop()
		won = e.campaign(ctx, true)
	})
	if won == nil {
		return lost
	}
	e.handOver(ctx, e.standby, nil)
	return nil
}

// handOver leaves the reason, if there is one, on the Lease.
func (*Election) handOver(ctx context.Context, l *lock, reason error) {
	if err := l.handOver(ctx, reason); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot hand the Lease over; it will expire")
	}
}
