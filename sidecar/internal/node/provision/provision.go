// Package provision creates and deletes the node's ordinary volumes.
//
// sig-storage-lib-external-provisioner drives both: it owns the queues, the
// retries, the PV finalizer and the events and metrics that users know. It was
// written for one process per cluster, so library.go fences it in: it sees only
// what is this node's to do, and the journal writes the PVs.
package provision

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// After Run's context ends, calls under way get drainTime to finish, and then held
// events get flushTime. That leaves room to sign off within a pod's default 30s.
const (
	drainTime = 20 * time.Second
	flushTime = 5 * time.Second
)

// Room is the node's account of its free space.
type Room interface {
	// Changed and Freed say that a volume was made or deleted.
	Changed()
	Freed()
	// Available measures a class afresh.
	Available(context.Context, *model.Class) model.Space
	// Refused says that size did not fit in class, and whether the same claim was
	// refused before. When it returns, the node's capacity and labels say so too.
	Refused(ctx context.Context, class string, size int64, again bool)
	// Published reports whether the scheduler is sent a class's capacity.
	Published(*model.Class) bool
	// Withdraw makes sure that the node no longer advertises what it cannot serve.
	Withdraw(ctx context.Context)
}

// Options are a Provisioner's dependencies.
type Options struct {
	Local   *state.View
	Journal *journal.Journal
	Sources datasource.Client
	Writer  *client.Writer
	Room    Room

	Events *events.Recorder
	// EventAPI receives the library's events.
	EventAPI typedcorev1.EventsGetter
	Registry prometheus.Registerer
	Metrics  *metrics.Cluster

	Workers              int
	RetryStart, RetryMax time.Duration
	// CheckDisk reports whether the journal can be written.
	CheckDisk func() error
	// Grace is how long the driver may be away, or keep failing, before its claims are released.
	Grace time.Duration
	// KeepVolumeMode forbids restoring a snapshot to another volume mode.
	KeepVolumeMode bool
}

// A Provisioner is the library's controller, and all that surrounds it.
type Provisioner struct {
	Options
	library *library

	// claims and volumes decide what the library gets to see, and records settles the journal.
	claims, volumes, records *loop.Loop[string]
	// backoffs ends the backoff of a class or of the node.
	backoffs *loop.Loop[string]
	outage   loop.Task

	gangs loop.Locks
	// turns is held by a gang that is tried again, and undone counts the volumes that gangs have given back.
	turns  sync.Mutex
	undone atomic.Int64
	// gathering times the wait for the rest of a claim's gang to be routed here.
	gathering loop.Timers[types.UID]
	// resting claims were refused as invalid, and are not retried before the given time.
	resting loop.Map[types.UID, time.Time]
	// admitted PVs have been found to be this node's.
	admitted loop.Map[string, types.UID]
	// unowned times the released PVs that are not this node's.
	unowned loop.Timers[types.UID]
	// withLibrary holds the claims and PVs that the library is working on, or will retry.
	withLibrary loop.Map[types.UID, bool]

	// failing times the claims whose creates fail, and lastMade holds each class's last success.
	failing  loop.Timers[types.UID]
	lastMade loop.Map[string, time.Time]
	terms    loop.Map[string, backoffTerm]
	// refused holds the claims that there was no room for.
	refused *utilcache.Expiring
	// cleanups paces the deletion of unfinished volumes that the driver fails at.
	cleanups loop.Map[string, cleanup]

	rush     *rush
	busy     atomic.Int64
	draining atomic.Bool
}

// New returns a provisioner that follows o.Local.
func New(logger klog.Logger, o Options) *Provisioner {
	p := &Provisioner{Options: o, refused: utilcache.NewExpiring()}
	p.rush = newRush(o.EventAPI, p.binding)
	p.library = newLibrary(logger, p)
	p.claims = loop.New(p.syncClaim, loop.Options{})
	p.volumes = loop.New(p.syncVolume, loop.Options{})
	p.records = loop.New(p.syncRecord, loop.Options{Workers: min(o.Workers, 8), RetryStart: 500 * time.Millisecond, RetryMax: settleEvery})
	p.backoffs = loop.New(p.syncBackoff, loop.Options{})
	p.outage = loop.NewTask(p.syncOutage, loop.Options{})
	p.claims.Resync(func() []string { return o.Local.Claims.Keys(p.unattended) })
	p.volumes.Resync(func() []string { return o.Local.Volumes.Keys(p.unattendedVolume) })

	o.Local.Claims.OnChange(p.claimChanged)
	o.Local.Volumes.OnChange(p.volumeChanged)
	o.Local.OnOwnClass(func(string) { p.retryClaims() })
	o.Local.OnNodeChange(p.retryClaims)
	o.Local.Driver.OnChange(p.driverChanged)
	o.Journal.OnChange(p.recordChanged)
	p.settleAll()
	return p
}

// Run provisions until ctx ends, and then lets the calls under way finish.
func (p *Provisioner) Run(ctx context.Context) {
	work, stop := context.WithCancel(context.WithoutCancel(ctx))
	loop.All(work, p.library.Run, func(context.Context) {
		defer stop()
		loop.All(ctx, p.claims.Run, p.volumes.Run, p.records.Run, p.backoffs.Run, p.outage.Run, p.rush.task.Run)
		p.draining.Store(true)
		p.awaitIdle(drainTime)
		last, cancel := context.WithTimeout(work, flushTime)
		defer cancel()
		_ = p.rush.send(last, 0) // What is lost is good news, which the claims' status tells as well.
	})
	p.awaitIdle(time.Second) // The library returns without waiting for the calls that it cancels.
}

// begin counts a call as under way until the returned function is called.
func (p *Provisioner) begin() (end func()) {
	p.busy.Add(1)
	return func() { p.busy.Add(-1) }
}

// awaitIdle waits for two quiet ticks, as the library's steps follow each other with small gaps.
func (p *Provisioner) awaitIdle(limit time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	for quiet := 0; quiet < 2 && loop.Pause(ctx, 10*time.Millisecond); {
		if quiet++; p.busy.Load() > 0 {
			quiet = 0
		}
	}
}

func (p *Provisioner) driverChanged() {
	p.outage.Kick()
	if !p.Local.Driver.Up() {
		return
	}
	p.retryClaims()
	p.settleAll()
	for _, pv := range p.Local.Volumes.List() {
		p.volumes.Add(pv.Name)
	}
}
