package lease

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// spread is the longest that a candidate waits before taking a vacant Lease,
	// so that most see the winner and send nothing.
	spread     = time.Second
	retryPause = time.Second
)

var errLost = errors.New("another process holds the Lease")

// NodeIdentity is the identity under which a node's sidecar holds the
// coordinator's Lease. It lets a restarted sidecar carry on at once.
func NodeIdentity(node string) string { return "node/" + node }

// ElectionOptions are an Election's dependencies.
type ElectionOptions struct {
	// Leases serves writes, and Watch the long-lived watch.
	Leases, Watch typed.LeaseInterface
	Driver        string
	Identity      string
	// Interval is the heartbeat interval, which sets the pace here too.
	Interval time.Duration
	// Report goes on the Lease, for the status and explain commands.
	Report model.Report
	// Lead does the coordinator's work until its context ends. If it is nil,
	// the process only observes.
	Lead func(context.Context)
}

// An Election picks one coordinator per driver. Unlike client-go's, it has
// candidates watch the Lease and not poll it, as every node is one.
type Election struct {
	ElectionOptions
	lease   *cache.Cache[observedRecord]
	changed chan struct{}
	// renewed is when the last successful renewal was sent, or nil outside a term.
	renewed atomic.Pointer[time.Time]
}

// An observedRecord is one version of the Lease, and when we saw it.
type observedRecord struct {
	holder, version string
	expires         time.Time
}

// NewElection returns an election.
func NewElection(o ElectionOptions) *Election {
	e := &Election{ElectionOptions: o, changed: make(chan struct{}, 1)}
	e.lease = cache.New(o.Watch, cache.Named(names.CoordinatorLease(o.Driver)), func(l *coordinationv1.Lease) *observedRecord {
		if last := e.lease.Get(cache.Key(l.Namespace, l.Name)); last != nil && last.version == l.ResourceVersion {
			return last // Listing it again is no sign of life.
		}
		duration := time.Duration(ptr.Deref(l.Spec.LeaseDurationSeconds, 0)) * time.Second
		return &observedRecord{holder: ptr.Deref(l.Spec.HolderIdentity, ""), version: l.ResourceVersion, expires: time.Now().Add(duration)}
	})
	e.lease.OnEach(func(*observedRecord) {
		select {
		case e.changed <- struct{}{}:
		default:
		}
	})
	return e
}

// With the default interval of 15s, the holder renews every 12s and is replaced after 17s.
func (e *Election) renewEvery() time.Duration { return e.Interval * 4 / 5 }
func (e *Election) duration() time.Duration {
	return e.renewEvery() + max(e.Interval/3, 3*time.Second)
}

// Leading reports whether this process holds the Lease and has been in touch
// with the API server within its duration. A term ends at the first longer gap,
// so whoever leads has not missed much of anyone's silence.
func (e *Election) Leading() bool {
	renewed := e.renewed.Load()
	return renewed != nil && time.Since(*renewed) < e.duration()
}

// Held reports whether, as far as this process can see, there is a coordinator.
func (e *Election) Held() bool {
	seen := e.seen()
	return e.Leading() || (seen.holder != "" && time.Now().Before(seen.expires))
}

func (e *Election) seen() observedRecord {
	if leases := e.lease.List(); len(leases) > 0 {
		return *leases[0]
	}
	return observedRecord{}
}

// Run takes part until ctx ends, and hands the Lease over if it holds it then.
func (e *Election) Run(ctx context.Context) {
	loop.All(ctx, e.lease.Run, func(ctx context.Context) {
		cache.Set{e.lease}.WaitSynced(ctx)
		for e.Lead != nil && e.awaitVacancy(ctx) {
			lease, err := e.acquire(ctx)
			if err == nil {
				e.serve(ctx, lease)
			} else if !errors.Is(err, errLost) && ctx.Err() == nil {
				klog.FromContext(ctx).Error(err, "Cannot stand for coordinator, will retry")
			}
			loop.Pause(ctx, retryPause)
		}
	})
}

// awaitVacancy returns true once the Lease is ours, free or expired, and false if ctx ends.
func (e *Election) awaitVacancy(ctx context.Context) bool {
	for ctx.Err() == nil {
		seen, wait := e.seen(), rand.N(spread)
		switch {
		case seen.holder == e.Identity:
			return true
		case seen.holder != "":
			wait += max(time.Until(seen.expires), 0)
		}
		select {
		case <-ctx.Done():
		case <-e.changed:
		case <-time.After(wait):
			if e.seen().version == seen.version {
				return true
			}
		}
	}
	return false
}

func (e *Election) acquire(ctx context.Context) (*coordinationv1.Lease, error) {
	seen := e.seen()
	return e.write(ctx, nil, func(live *coordinationv1.Lease) bool {
		expired := live.ResourceVersion == seen.version && !time.Now().Before(seen.expires)
		return expired || ptr.Deref(live.Spec.HolderIdentity, "") == ""
	})
}

// write renews lease. Given nil, it reads the Lease first, and takes it if it
// is ours or vacant says so.
func (e *Election) write(ctx context.Context, lease *coordinationv1.Lease, vacant func(*coordinationv1.Lease) bool) (*coordinationv1.Lease, error) {
	ctx, cancel := context.WithTimeout(ctx, e.duration()-e.renewEvery())
	defer cancel()
	var err error
	if lease == nil {
		if lease, err = read(ctx, e.Leases, names.CoordinatorLease(e.Driver)); err != nil {
			return nil, err
		}
		if ptr.Deref(lease.Spec.HolderIdentity, "") != e.Identity && !vacant(lease) {
			return nil, errLost
		}
	}
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, names.Report, encode(e.Report))
	sent := time.Now()
	lease, err = renew(ctx, e.Leases, lease, e.Driver, e.Identity, e.duration())
	switch {
	case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
		return nil, errLost
	case err == nil:
		e.renewed.Store(&sent)
	}
	return lease, err
}

// serve runs one term.
func (e *Election) serve(ctx context.Context, lease *coordinationv1.Lease) {
	logger := klog.FromContext(ctx)
	logger.Info("Became the coordinator")
	term, end := context.WithCancel(ctx)
	loop.All(term, e.Lead, func(term context.Context) {
		defer end()
		defer e.renewed.Store(nil)
		if err := e.keep(term, lease); ctx.Err() == nil {
			logger.Error(err, "No longer the coordinator")
		}
	})
	if ctx.Err() != nil {
		if err := e.resign(context.WithoutCancel(ctx)); err != nil {
			logger.Error(err, "Cannot hand over the coordinator's Lease; it will expire")
		}
	}
}

// keep renews the Lease until ctx ends or it is lost, and returns why.
func (e *Election) keep(ctx context.Context, lease *coordinationv1.Lease) (err error) {
	deleted := func(live *coordinationv1.Lease) bool { return live.ResourceVersion == "" }
	for wait := time.Until(e.renewed.Load().Add(e.renewEvery())); loop.Pause(ctx, wait); {
		if !e.Leading() {
			return errors.Join(errors.New("the Lease was not renewed in time"), err)
		}
		reread := lease == nil
		switch lease, err = e.write(ctx, lease, deleted); {
		case err == nil:
			wait = time.Until(e.renewed.Load().Add(e.renewEvery()))
		case errors.Is(err, errLost) && reread:
			return err
		case errors.Is(err, errLost):
			wait = 0
		default:
			wait = retryPause
		}
	}
	return ctx.Err()
}

func (e *Election) resign(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	lease, err := read(ctx, e.Leases, names.CoordinatorLease(e.Driver))
	if err != nil || ptr.Deref(lease.Spec.HolderIdentity, "") != e.Identity {
		return err
	}
	_, err = renew(ctx, e.Leases, lease, e.Driver, "", e.duration())
	return err
}
