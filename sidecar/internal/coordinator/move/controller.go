package move

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// stallAfter is how long a move may show no progress before it counts as stalled.
	stallAfter = 5 * time.Minute
	// A move is looked at often while its phase is young, as a pod may be down.
	quickestLook, slowestLook = 200 * time.Millisecond, 3 * time.Second
)

// Options are a Controller's dependencies.
type Options struct {
	Settings
	View *state.View
	// API serves requests, and Watch the long-lived watch.
	API, Watch kubernetes.Interface
	Sources    datasource.Client
	Events     *events.Recorder
	Metrics    *metrics.Cluster
	// PerNode is how many moves may copy to or from a node at once.
	PerNode int
}

// A Controller starts the moves that claims ask for, and sees them through.
type Controller struct {
	Options
	machine *machine
	records *cache.Cache[Record]
	byClaim *cache.Index[Record]

	requests, moves, strays *loop.Loop[string]
	retirer                 *retirer
	// asking finds the claims whose annotations need an answer.
	asking *cache.Index[model.Claim]
	// tries paces the requests that keep being refused or undone.
	tries *loop.Damper
	paces loop.Map[string, pace]
}

// A pace is how a move has been getting on.
type pace struct {
	phase    model.MovePhase
	progress mover.Progress
	// entered is when the phase began, read when the progress was read, and advanced when either last changed.
	entered, read, advanced time.Time
}

// New returns a controller that follows o.View.
func New(o Options) *Controller {
	core := o.API.CoreV1()
	c := &Controller{Options: o, retirer: newRetirer(o), tries: loop.NewDamper(2, time.Minute), machine: &machine{
		Settings: o.Settings, cluster: liveCluster{client.Live{API: core}, o},
		records: core.ConfigMaps(o.Namespace), pvs: core.PersistentVolumes(),
		staging: core.PersistentVolumeClaims(o.Namespace), pods: core.Pods(o.Namespace), secrets: core.Secrets(o.Namespace),
	}}
	c.records = c.newRecords(o.Watch)
	c.byClaim = c.records.Index((*Record).claimKeys)
	c.asking = o.View.Claims.IndexBy(func(claim *model.Claim) string { return state.When(needsAnswer(claim), all) })

	// One worker starts moves, so that each start sees the last.
	c.requests = loop.New(c.syncRequest, loop.Options{Name: "move_requests"})
	c.moves = loop.New(c.syncMove, loop.Options{Name: "moves", Workers: 8, RetryStart: 100 * time.Millisecond, RetryMax: slowestLook})
	c.strays = loop.New(c.syncStray, loop.Options{})
	c.requests.Resync(c.askingKeys)
	c.moves.Resync(func() []string { c.count(); return nil })

	c.records.OnChange(func(old, current *Record) {
		if c.moves.Add(cmp.Or(current, old).Name()); current == nil {
			for _, key := range c.askingKeys() {
				c.requests.Add(key)
			}
		}
	})
	o.View.Claims.OnEach(func(claim *model.Claim) {
		if needsAnswer(claim) {
			c.requests.Add(claim.Key())
		}
	})
	o.View.Volumes.OnEach(func(pv *model.Volume) {
		if pv.MovedBy() != "" && pv.Driver == o.View.Driver {
			c.strays.Add(pv.Name)
		}
	})
	return c
}

// all is the one term of an index that serves as a set.
const all = "all"

func (c *Controller) newRecords(api kubernetes.Interface) *cache.Cache[Record] {
	selector := cache.Selector{Labels: labels.Set{names.DriverLabel: c.View.Driver}.String() + "," + names.MovedBy}
	return cache.New(api.CoreV1().ConfigMaps(c.Namespace), selector, recordOf)
}

// Run moves volumes until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	loop.All(ctx, c.records.Run, func(ctx context.Context) {
		cache.Set{c.records}.WaitSynced(ctx)
		loop.All(ctx, c.requests.Run, c.moves.Run, c.strays.Run, c.retirer.volumes.Run)
	})
}

func (c *Controller) syncMove(ctx context.Context, name string) (time.Duration, error) {
	defer c.count()
	object, err := get(ctx, c.machine.records, name)
	if object == nil {
		if err == nil {
			c.paces.Delete(name)
			c.machine.forget(name)
		}
		return 0, err
	}
	record := recordOf(object)
	if record.damage != nil {
		c.paces.Update(name, func(p pace, _ bool) pace { return pace{advanced: cmp.Or(p.advanced, time.Now())} })
		c.warnDamaged(record)
		return 0, nil
	}

	r, err := c.machine.advance(ctx, record)
	if r.finished {
		c.Metrics.MovesEnded.WithLabelValues(resultOf(r.Outcome)).Inc()
		c.sayEnded(r)
		return 0, nil
	}
	if apierrors.IsConflict(err) {
		return quickestLook, nil
	}
	w, waits := errors.AsType[waiting](err)
	p := c.measure(ctx, r)
	if w.blocked || client.Rejected(err) {
		c.warnWaiting(r, err)
	}
	shown := each(r.parts, func(part part) error {
		if part.claim == nil {
			return nil
		}
		status := r.status(part, err.Error())
		status.Bytes, status.Total, status.Rate = p.progress.Bytes, p.progress.Total, p.progress.Rate
		return r.announce(ctx, part, status)
	})
	if !waits {
		return 0, err
	}
	return min(max(time.Since(p.entered)/10, quickestLook), slowestLook), shown
}

func resultOf(outcome model.MovePhase) string {
	if outcome == model.MoveQueued {
		outcome = model.MoveCanceled
	}
	return strings.ToLower(string(outcome))
}

// measure notes a move's phase, and reads its progress once a second.
func (c *Controller) measure(ctx context.Context, r *run) pace {
	p, _ := c.paces.Get(r.Name())
	if now := time.Now(); p.phase != r.Phase {
		p = pace{phase: r.Phase, entered: now, advanced: now}
	}
	if len(r.senders) > 0 && time.Since(p.read) >= time.Second {
		var sum mover.Progress
		for _, sender := range r.senders {
			one := r.Progress(ctx, sender)
			sum = mover.Progress{Bytes: sum.Bytes + one.Bytes, Total: sum.Total + one.Total, Rate: sum.Rate + one.Rate}
		}
		if p.read = time.Now(); sum.Bytes != p.progress.Bytes {
			p.advanced = p.read
		}
		p.progress = sum
	}
	c.paces.Set(r.Name(), p)
	return p
}

func (c *Controller) count() {
	paces, stalled := c.paces.Clone(), 0
	for _, p := range paces {
		if time.Since(p.advanced) > stallAfter {
			stalled++
		}
	}
	c.Metrics.Moves.Set(float64(len(paces)))
	c.Metrics.StalledMoves.Set(float64(stalled))
}

func (c *Controller) syncStray(ctx context.Context, name string) (time.Duration, error) {
	pv := c.View.Volumes.Get(name)
	if pv == nil || pv.MovedBy() == "" {
		return 0, nil
	}
	if c.records.Get(cache.Key(c.Namespace, pv.MovedBy())) != nil {
		return slowestLook, nil
	}
	if err := c.machine.sweep(ctx, name); !errors.As(err, new(waiting)) {
		return slowestLook, err
	}
	return time.Second, nil
}
