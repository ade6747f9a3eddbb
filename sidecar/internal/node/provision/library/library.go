// Package library adapts sig-storage-lib-external-provisioner to one node.
//
// The library drives provisioning and deletion: it owns the queues, the retries, the
// PV finalizer, and the events and metrics that users know. It was written for one
// process per cluster, so here it sees only the claims and PVs that are enqueued.
package library

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v10/controller"
	librarymetrics "sigs.k8s.io/sig-storage-lib-external-provisioner/v10/controller/metrics"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// drainTime is how long calls under way get to finish. It leaves time to sign off within a pod's default 30s.
const drainTime = 20 * time.Second

// ErrDone marks an attempt that needs neither a retry nor an event of the library's.
var ErrDone = errors.New("nothing more to do")

// A Provisioner does the work. Any error but ErrDone has the library record an event and retry.
type Provisioner interface {
	// ShouldProvision and ShouldDelete drop an object before it has caused any event or metric.
	ShouldProvision(*corev1.PersistentVolumeClaim) bool
	ShouldDelete(*corev1.PersistentVolume) bool
	// Provision makes the volume and writes its PV. Delete deletes only the volume.
	Provision(context.Context, *corev1.PersistentVolumeClaim) (*corev1.PersistentVolume, error)
	Delete(context.Context, *corev1.PersistentVolume) error
}

// Options are a Controller's dependencies.
type Options struct {
	Provisioner          Provisioner
	Local                *state.View
	EventAPI             typedcorev1.EventsGetter
	Registry             prometheus.Registerer
	Workers              int
	RetryStart, RetryMax time.Duration
}

// A Controller is the library's controller, for one node.
type Controller struct {
	Options
	library         *controller.ProvisionController
	claims, volumes *informerShim
	byUID           *cache.Index[state.Claim]
	events          *eventHolder
	// enqueued holds the PVs that the library may see, and tracked what it is working on or will retry.
	enqueued loop.Map[string, types.UID]
	tracked  loop.Map[types.UID, bool]
	busy     atomic.Int64
	draining atomic.Bool
}

// New returns a controller that follows o.Local.
func New(logger klog.Logger, o Options) *Controller {
	l := &Controller{Options: o}
	l.follow()
	pending := o.Local.Claims.IndexBy(func(c *state.Claim) string { return strconv.FormatBool(o.Local.Assigned(c)) })
	l.events = newEventHolder(o.EventAPI, func() bool { return pending.Count("true") > 0 })
	l.byUID = o.Local.Claims.IndexBy(func(c *state.Claim) string { return string(c.UID) })
	l.claims = newInformerShim(l.findClaim)
	l.volumes = newInformerShim(l.findVolume)
	classes := newInformerShim(l.findClass)

	m := librarymetrics.New("controller")
	o.Registry.MustRegister(
		m.PersistentVolumeClaimProvisionTotal, m.PersistentVolumeClaimProvisionFailedTotal, m.PersistentVolumeClaimProvisionDurationSeconds,
		m.PersistentVolumeDeleteTotal, m.PersistentVolumeDeleteFailedTotal, m.PersistentVolumeDeleteDurationSeconds,
	)
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[any](o.RetryStart, o.RetryMax)
	client := wrappedClient{o.Local.API, wrappedCore{o.Local.API.CoreV1(), l}}
	defer protectScheme()()
	l.library = controller.NewProvisionController(logger, client, o.Local.Driver.Name, adapter{l},
		controller.ClaimsInformer(l.claims), controller.VolumesInformer(l.volumes), controller.ClassesInformer(classes),
		controller.NodesLister(anyNode{}),
		controller.LeaderElection(false),
		controller.AddFinalizer(true),                                               // Its default strips the finalizer.
		controller.FailedProvisionThreshold(0), controller.FailedDeleteThreshold(0), // Never give up.
		controller.CreateProvisionedPVLimiter(backoff), // Its other store deletes volumes on its own.
		controller.RateLimiter(backoff),
		controller.Threadiness(o.Workers),
		controller.MetricsInstance(m),
	)
	return l
}

func (l *Controller) findClaim(uid string) (any, bool) {
	if c := l.byUID.Any(uid); c != nil && c.Selected == l.Local.NodeName {
		return c.Object, true
	}
	return nil, false
}

func (l *Controller) findVolume(name string) (any, bool) {
	uid, _ := l.enqueued.Get(name)
	if pv := l.Local.Volumes.Get(name); pv != nil && pv.UID == uid {
		return pv.Object, true
	}
	return nil, false
}

func (l *Controller) findClass(name string) (any, bool) {
	if class := l.Local.Class(name); class != nil {
		return class.StorageClass, true
	}
	return nil, false
}

var schemeMu sync.Mutex

// protectScheme lasts for one call of the library's constructor. That adds the core types to
// client-go's global scheme, which has them already. Any request that is being encoded
// meanwhile, even by a program that embeds us, reads the same maps, and that ends the process.
func protectScheme() (restore func()) {
	schemeMu.Lock()
	add := corev1.AddToScheme
	corev1.AddToScheme = func(s *runtime.Scheme) error {
		if s == scheme.Scheme {
			return nil
		}
		return add(s)
	}
	return func() {
		corev1.AddToScheme = add
		schemeMu.Unlock()
	}
}

// follow forgets the claims and PVs that have left the node.
func (l *Controller) follow() {
	l.Local.Claims.OnChange(func(old, current *state.Claim) {
		if old != nil && (!l.Local.Assigned(current) || old.UID != current.UID) {
			l.tracked.Delete(old.UID)
		}
	})
	l.Local.Volumes.OnChange(func(old, current *state.Volume) {
		if old != nil && (current == nil || current.UID != old.UID) {
			l.enqueued.Delete(old.Name)
			l.tracked.Delete(old.UID)
		}
	})
}

// EnqueueClaim has the library provision a claim now, even if it was waiting to retry.
func (l *Controller) EnqueueClaim(c *state.Claim) { l.claims.enqueue(c.Object) }

// EnqueueVolume has the library delete a PV or correct its finalizer. The PV must be this node's.
func (l *Controller) EnqueueVolume(pv *state.Volume) {
	l.enqueued.Set(pv.Name, pv.UID)
	l.volumes.enqueue(pv.Object)
}

// Tracks reports whether the library is working on a claim or PV, or will retry it.
func (l *Controller) Tracks(uid types.UID) bool {
	_, tracked := l.tracked.Get(uid)
	return tracked
}

// Run works until ctx ends, and then lets the calls under way finish.
func (l *Controller) Run(ctx context.Context) {
	work, stop := context.WithCancel(context.WithoutCancel(ctx))
	loop.All(work, l.library.Run, l.events.Run, func(context.Context) {
		defer stop()
		<-ctx.Done()
		l.draining.Store(true)
		l.awaitIdle(drainTime)
	})
	l.awaitIdle(time.Second) // The library returns without waiting for the calls that it cancels.
}

// begin counts a call as under way until the returned function is called.
func (l *Controller) begin() (end func()) {
	l.busy.Add(1)
	return func() { l.busy.Add(-1) }
}

// awaitIdle waits for two quiet ticks, as the library's steps follow each other with small gaps.
func (l *Controller) awaitIdle(limit time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	for quiet := 0; quiet < 2; {
		if !loop.Pause(ctx, 10*time.Millisecond) {
			return
		}
		quiet++
		if l.busy.Load() > 0 {
			quiet = 0
		}
	}
}
