package lease

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const retryPause = time.Second

var errLost = errors.New("another process holds the Lease")

// A lock is one Lease that processes compete for.
type lock struct {
	*ElectionOptions
	name       string
	renewEvery time.Duration
	// report returns what to write on the Lease.
	report func() model.Report

	records *cache.Cache[observedRecord]
	// held is the Lease as we last wrote it, or nil if that is in doubt.
	held *coordinationv1.Lease
	// renewed is when the last successful renewal was sent, or nil while we do not hold the Lease.
	renewed atomic.Pointer[time.Time]
	refusal atomic.Pointer[error]
}

// An observedRecord is one version of a Lease, with its times by our clock.
type observedRecord struct {
	holder, version  string
	written, expires time.Time
	report           model.CoordinatorReport
}

func newLock(o *ElectionOptions, name string, renewEvery time.Duration, report func() model.Report) *lock {
	l := &lock{ElectionOptions: o, name: name, renewEvery: renewEvery, report: report}
	l.records = cache.New(o.Watch, cache.Named(name), l.observe)
	return l
}

func (l *lock) observe(lease *coordinationv1.Lease) *observedRecord {
	last := l.seen()
	written := time.Now()
	switch last.version {
	case lease.ResourceVersion:
		return &last // Listing it again is no sign of life.
	case "":
		age, _ := l.age(lease)
		written = written.Add(-age)
	}
	return &observedRecord{
		holder:  holderOf(lease),
		version: lease.ResourceVersion,
		report:  ptr.Deref(model.ReportOf(lease).Coordinator, model.CoordinatorReport{}),
		written: written,
		expires: written.Add(durationOf(lease)),
	}
}

func holderOf(lease *coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") }

func durationOf(lease *coordinationv1.Lease) time.Duration {
	return time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0)) * time.Second
}

func (l *lock) age(lease *coordinationv1.Lease) (least, most time.Duration) {
	return l.Clock.Age(model.LastWrite(lease), ptr.Deref(lease.Spec.RenewTime, metav1.MicroTime{}).Time)
}

func (l *lock) seen() observedRecord {
	if records := l.records.List(); len(records) > 0 {
		return *records[0]
	}
	return observedRecord{}
}

// timeout is how long a renewal may take before the Lease expires.
func (l *lock) timeout() time.Duration  { return max(l.Interval/3, 3*time.Second) }
func (l *lock) duration() time.Duration { return l.renewEvery + l.timeout() }

// ours reports whether we hold the Lease, and have renewed it within its duration.
func (l *lock) ours() bool {
	renewed := l.renewed.Load()
	return renewed != nil && time.Since(*renewed) < l.duration()
}

// vacantIn returns how long another process still holds the Lease, as far as we can see.
func (l *lock) vacantIn() time.Duration {
	if seen := l.seen(); seen.holder != "" && seen.holder != l.Identity {
		return max(time.Until(seen.expires), 0)
	}
	return 0
}

// acquire takes the Lease if it is vacant, or if force is set. It first shows the live Lease to succeed.
func (l *lock) acquire(ctx context.Context, force bool, succeed func(previous *coordinationv1.Lease)) error {
	seen := l.seen()
	expired := l.vacantIn() == 0
	l.held = nil
	return l.write(ctx, func(live *coordinationv1.Lease) bool {
		succeed(live)
		free := holderOf(live) == "" || holderOf(live) == l.Identity
		forfeited := live.ResourceVersion == seen.version && (expired || force)
		return free || forfeited
	})
}

// write renews the Lease. If that is in doubt, it reads it first, and goes on only if mayTake agrees.
func (l *lock) write(ctx context.Context, mayTake func(live *coordinationv1.Lease) bool) (err error) {
	ctx, cancel := context.WithTimeout(ctx, l.timeout())
	defer cancel()
	lease := l.held
	if lease == nil {
		if lease, err = read(ctx, l.Leases, l.name); err != nil {
			return err
		}
		if !mayTake(lease) {
			return errLost
		}
	}
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, names.Report, encode(l.report()))
	sent := time.Now()
	l.held, err = renew(ctx, l.Leases, lease, l.Driver, l.Identity, l.duration())
	switch {
	case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
		return errLost
	case client.Rejected(err):
		l.refusal.Store(&err)
	case err == nil:
		l.renewed.Store(&sent)
		l.refusal.Store(nil)
	}
	return err
}

// keep renews the Lease until ctx ends or it is lost, and returns why.
func (l *lock) keep(ctx context.Context) (err error) {
	defer l.renewed.Store(nil)
	oursOrDeleted := func(live *coordinationv1.Lease) bool {
		return holderOf(live) == l.Identity || live.ResourceVersion == ""
	}
	for wait := time.Until(l.renewed.Load().Add(l.renewEvery)); loop.Pause(ctx, wait); {
		if !l.ours() {
			return errors.Join(errors.New("the Lease was not renewed in time"), err)
		}
		reread := l.held == nil
		err = l.write(ctx, oursOrDeleted)
		switch {
		case err == nil:
			wait = time.Until(l.renewed.Load().Add(l.renewEvery))
		case errors.Is(err, errLost) && reread:
			return err
		case errors.Is(err, errLost):
			wait = 0
		default:
			wait = retryPause
		}
	}
	return context.Cause(ctx)
}

// handOver gives the Lease up if it names us, even once ctx has ended. It notes a reason that is not nil.
func (l *lock) handOver(ctx context.Context, reason error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	lease, err := read(ctx, l.Leases, l.name)
	if err != nil || holderOf(lease) != l.Identity {
		return err
	}
	report := model.ReportOf(lease)
	if reason != nil {
		report.Problems = append(report.Problems, "resigned, as it "+reason.Error())
	}
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, names.Report, encode(report))
	_, err = renew(ctx, l.Leases, lease, l.Driver, "", l.duration())
	return err
}
