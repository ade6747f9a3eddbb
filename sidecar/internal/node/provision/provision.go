// Package provision creates and deletes the node's ordinary volumes.
//
// A claim goes from syncClaim (claims.go), which waits until nothing stands in its way,
// through the library's queue to Provision (create.go). What follows a failure is in
// failure.go. A PV goes from syncVolume to Delete (delete.go) in the same way.
package provision

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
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
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/capacity"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/provision/library"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// Options are a Provisioner's dependencies.
type Options struct {
	Local    *state.View
	Journal  *journal.Journal
	Sources  datasource.Client
	Writer   *client.Writer
	Capacity *capacity.Advertiser

	Events *events.Recorder
	// EventAPI receives the library's events.
	EventAPI typedcorev1.EventsGetter
	Registry prometheus.Registerer
	Metrics  *metrics.Cluster

	Workers              int
	RetryStart, RetryMax time.Duration
	// CheckDisk reports whether the journal can be written.
	CheckDisk func() error
	// Grace is how long the driver may be away, or keep failing, before its claims are rescheduled.
	Grace time.Duration
	// KeepVolumeMode forbids restoring a snapshot to another volume mode.
	KeepVolumeMode bool
	// OwnNamespace is where the coordinator creates staging claims.
	OwnNamespace string
	// FollowSources sends a clone or restore on to the node of its source. A coordinator does that before the claim arrives.
	FollowSources bool
}

// A Provisioner makes and deletes volumes, when the library asks it to.
type Provisioner struct {
	Options
	library *library.Controller

	// claims and volumes decide what the library gets to see, and records reconciles the journal.
	claims, volumes, records *loop.Loop[string]
	// backoffs ends the backoff of a class or of the node.
	backoffs *loop.Loop[string]
	outage   loop.Task

	gangs loop.Locks
	// turns is held by a gang that is tried again, and undone counts the volumes that gangs have given back.
	turns  sync.Mutex
	undone atomic.Int64
	// siblingWait times the wait for the rest of a claim's gang to be routed here.
	siblingWait  loop.Timers[types.UID]
	siblingReads *rate.Limiter
	goneSiblings *utilcache.Expiring
	// backoffUntil holds the time before which a claim that was refused as invalid is not retried.
	backoffUntil loop.Map[types.UID, time.Time]

	// failing times the claims whose creates fail, and lastMade holds each class's last success.
	failing  loop.Timers[types.UID]
	lastMade loop.Map[string, time.Time]
	terms    loop.Map[string, backoffTerm]
	// refused holds the claims that there was no capacity for.
	refused *utilcache.Expiring
	// cleanups paces the deletion of unfinished volumes that the driver fails at.
	cleanups loop.Map[string, cleanup]
}

// New returns a provisioner that follows o.Local.
func New(logger klog.Logger, o Options) *Provisioner {
	p := &Provisioner{
		Options: o, refused: utilcache.NewExpiring(),
		siblingReads: rate.NewLimiter(siblingReadRate, siblingReadBurst), goneSiblings: utilcache.NewExpiring(),
	}
	p.library = library.New(logger, library.Options{
		Provisioner: p, Local: o.Local, EventAPI: o.EventAPI, Registry: o.Registry,
		Workers: o.Workers, RetryStart: o.RetryStart, RetryMax: o.RetryMax,
	})
	p.claims = loop.New(p.syncClaim, loop.Options{})
	p.volumes = loop.New(p.syncVolume, loop.Options{})
	p.records = loop.New(p.syncRecord, loop.Options{Workers: min(o.Workers, 8), RetryStart: 500 * time.Millisecond, RetryMax: reconcileEvery})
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
	p.reconcileAll()
	return p
}

// Run provisions until ctx ends, and then lets the calls under way finish.
func (p *Provisioner) Run(ctx context.Context) {
	loop.All(ctx, p.library.Run, p.claims.Run, p.volumes.Run, p.records.Run, p.backoffs.Run, p.outage.Run)
}

func (p *Provisioner) driverChanged() {
	p.outage.Kick()
	if !p.Local.Driver.Up() {
		return
	}
	p.retryClaims()
	p.reconcileAll()
	for _, pv := range p.Local.Volumes.List() {
		p.volumes.Add(pv.Name)
	}
}
