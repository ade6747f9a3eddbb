package move

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/plan"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/transfer"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// keepFor is how long a move that has ended stays.
	keepFor = 24 * time.Hour
	// A move is looked at often while it has just advanced, as a pod may be down, and seldom while it waits for a person.
	quickLook, slowLook, idleLook = 200 * time.Millisecond, 3 * time.Second, 15 * time.Second
)

// Options are a Controller's dependencies.
type Options struct {
	View *state.View
	// API serves requests, and Watch long-lived watches.
	API, Watch kubernetes.Interface
	Sources    datasource.Client
	// MoveAPI is nil, and Moves stays empty, if VolumeMoves cannot be read.
	MoveAPI v1alpha1.Moves
	Moves   *cache.Cache[v1alpha1.VolumeMove]
	Events  *events.Recorder
	Metrics *metrics.Cluster

	// Namespace is our own.
	Namespace string
	Movers    transfer.Settings
	// Grace is the unit of a move's patience.
	Grace time.Duration
	// PerNode is how many moves may copy to or from a node at once.
	PerNode int
	// Off says why moves are off, or is empty. Those that are under way are then only brought to an end.
	Off string
}

// A Controller starts VolumeMoves in turn, and sees them through.
type Controller struct {
	Options
	machine *machine
	planner *plan.Planner
	census  *plan.Census
	objects objects
	records records
	byTry   *cache.Index[v1alpha1.VolumeMove]

	queue    *queue
	moves    *loop.Loop[string]
	recorded *loop.Loop[string]
	strays   *loop.Loop[string]
	counting loop.Task
}

// New returns a controller that follows o.View and o.Moves.
func New(o Options) *Controller {
	core := o.API.CoreV1()
	c := &Controller{Options: o, census: plan.NewCensus(o.Watch.CoreV1())}
	c.objects = objects{o.MoveAPI}
	c.records = records{core.ConfigMaps(o.Namespace), o.View.Driver}
	c.planner = &plan.Planner{View: o.View, API: o.API, Sources: o.Sources, Pods: c.census.Pods}
	c.machine = &machine{
		cluster:   liveCluster{client.Live{API: core}, c.planner},
		namespace: o.Namespace, driver: o.View.Driver, grace: o.Grace, off: o.Off != "",
		pvs: core.PersistentVolumes(), staging: core.PersistentVolumeClaims(o.Namespace), configMaps: core.ConfigMaps(o.Namespace),
		copier: &transfer.Movers{
			Settings: o.Movers, Pods: core.Pods(o.Namespace), Secrets: core.Secrets(o.Namespace), ConfigMaps: core.ConfigMaps(o.Namespace),
			Log: transfer.LogOf(core.Pods(o.Namespace)),
		},
	}
	c.byTry = o.Moves.IndexBy(tryName)

	pace := loop.Options{Workers: 8, RetryStart: 100 * time.Millisecond, RetryMax: slowLook}
	c.recorded = loop.New(c.syncRecord, pace)
	pace.Name = "moves"
	c.moves = loop.New(c.syncMove, pace)
	c.strays = loop.New(c.syncStray, loop.Options{})
	c.counting = loop.NewTask(c.count, loop.Options{})
	c.queue = newQueue(c)

	o.Moves.OnChange(c.moveChanged)
	// A move that waits for a person is seldom looked at, and its pod is down once they have deleted it.
	waiting := o.Moves.Index(func(move *v1alpha1.VolumeMove) []string {
		if move.Status.Actor == "" || move.Status.Driver != o.View.Driver {
			return nil
		}
		return Claims(move)
	})
	o.View.Pods.OnEach(func(pod *model.Pod) {
		for _, claim := range pod.ClaimKeys() {
			if move := waiting.Any(claim); move != nil {
				c.moves.Add(move.Name)
			}
		}
	})
	o.View.Volumes.OnEach(func(pv *model.Volume) {
		if pv.MovedBy() != "" && pv.Driver == o.View.Driver {
			c.strays.Add(pv.Name)
		}
	})
	return c
}

func tryName(move *v1alpha1.VolumeMove) string {
	if move.Status.Try == nil {
		return ""
	}
	return move.Status.Try.Name
}

// Run moves volumes until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	loop.All(ctx, c.census.Run, c.queue.task.Run, c.moves.Run, c.findRecords, c.recorded.Run, c.strays.Run, c.counting.Run)
}

func (c *Controller) mayBeOurs(move *v1alpha1.VolumeMove) bool {
	return move.Status.Driver == "" || move.Status.Driver == c.View.Driver
}

// moveChanged passes over a change of progress, which is only our own write coming back.
func (c *Controller) moveChanged(old, current *v1alpha1.VolumeMove) {
	if old != nil && current != nil && sameCourse(old, current) {
		return
	}
	c.queue.task.KickAfter(20 * time.Millisecond)
	c.counting.KickAfter(time.Second)
	if current != nil && current.Status.Driver == c.View.Driver && !current.Status.Phase.Waiting() {
		c.moves.Add(current.Name)
	}
}

func sameCourse(a, b *v1alpha1.VolumeMove) bool {
	sameWish := a.Generation == b.Generation && a.Annotations[names.AskedBy] == b.Annotations[names.AskedBy]
	return sameWish && a.UID == b.UID && a.Status.Phase == b.Status.Phase && a.Status.Actor == b.Status.Actor
}

func (c *Controller) syncMove(ctx context.Context, name string) (time.Duration, error) {
	move, err := c.objects.get(ctx, name)
	switch {
	case move == nil || move.Status.Phase.Waiting():
		return 0, err
	case move.Status.Phase.Ended():
		return c.expire(ctx, move)
	}
	return c.advance(ctx, c.objects, move)
}

// expire deletes a move a day after its end. One that answers an annotation stays as long as that does, or the claim would be moved again.
func (c *Controller) expire(ctx context.Context, move *v1alpha1.VolumeMove) (time.Duration, error) {
	if err := c.objects.close(ctx, move); err != nil || move.Annotations[names.AskedBy] != "" {
		return 0, client.Failure(err, "close move "+move.Name)
	}
	ended := ptr.Deref(move.Status.CompletedAt, move.CreationTimestamp)
	if left := keepFor - time.Since(ended.Time); left > 0 {
		return left, nil
	}
	return 0, client.Failure(c.MoveAPI.Delete(ctx, move.Name, client.Unchanged(move.UID, move.ResourceVersion)), "delete move "+move.Name)
}

func (c *Controller) advance(ctx context.Context, ledger ledger, move *v1alpha1.VolumeMove) (time.Duration, error) {
	if err := damage(move.Status); err != nil {
		c.warnDamaged(subjectOf(move), err)
		return 0, nil
	}
	volumes := move.Status.Try.Volumes
	err := c.machine.advance(ctx, ledger, move)
	switch {
	case err == nil:
		c.countEnded(move.Status.Phase)
		c.sayEnded(move, volumes)
		return quickLook, nil
	case apierrors.IsConflict(err):
		return quickLook, nil
	}
	if move.Status.Actor != "" || client.Rejected(err) {
		c.warnWaiting(move, volumes, err)
	}
	if !errors.As(err, new(waiting)) {
		return 0, err
	}
	return nextLook(move.Status), nil
}

func nextLook(status v1alpha1.VolumeMoveStatus) time.Duration {
	longest := slowLook
	if status.Actor != "" {
		longest = idleLook
	}
	if !status.Try.Fenced && status.Progress.Work > 0 {
		return time.Second
	}
	return min(max(time.Since(status.AdvancedAt.Time)/10, quickLook), longest)
}

// findRecords queues the moves that are in ConfigMaps. Only the coordinator writes those, so one list is enough.
func (c *Controller) findRecords(ctx context.Context) {
	selector := metav1.ListOptions{LabelSelector: labels.Set{names.DriverLabel: c.View.Driver}.String() + "," + names.MovedBy}
	_ = loop.Persist(ctx, "Cannot list the records of moves", func() error { // It fails only once ctx has ended.
		list, err := c.API.CoreV1().ConfigMaps(c.Namespace).List(ctx, selector)
		if err != nil {
			return err
		}
		for _, object := range list.Items {
			if object.Name == object.Labels[names.MovedBy] {
				c.recorded.Add(object.Name)
			}
		}
		return nil
	})
}

func (c *Controller) syncRecord(ctx context.Context, name string) (time.Duration, error) {
	move, err := c.records.get(ctx, name)
	switch {
	case errors.Is(err, errDamaged):
		c.warnDamaged(&corev1.ObjectReference{APIVersion: "v1", Kind: "ConfigMap", Namespace: c.Namespace, Name: name}, err)
		return 0, nil
	case move == nil:
		return 0, err
	case !move.Status.Phase.UnderWay():
		return 0, c.records.close(ctx, move)
	}
	return c.advance(ctx, c.records, move)
}

// syncStray looks after a marked PV until it is known to have a move.
func (c *Controller) syncStray(ctx context.Context, name string) (time.Duration, error) {
	seen := c.View.Volumes.Get(name)
	if seen == nil || seen.MovedBy() == "" {
		return 0, nil
	}
	if c.byTry.Count(seen.MovedBy()) > 0 {
		return slowLook, nil
	}
	pv, err := client.Get(ctx, c.machine.pvs, name)
	if pv == nil || pv.Annotations[names.MovedBy] != seen.MovedBy() {
		return slowLook, err
	}
	exists, err := c.tryExists(ctx, seen.MovedBy())
	if !exists && err == nil {
		err = c.machine.sweep(ctx, pv)
		c.recorded.Add(seen.MovedBy())
	}
	return slowLook, client.Failure(err, "tidy PV "+name)
}

// tryExists goes by live reads.
func (c *Controller) tryExists(ctx context.Context, name string) (bool, error) {
	record, err := client.Get(ctx, c.records.api, name)
	if record != nil || err != nil || c.MoveAPI == nil {
		return record != nil, err
	}
	list, err := c.MoveAPI.List(ctx, metav1.ListOptions{})
	if apierrors.IsNotFound(err) {
		return false, nil // The CRD has been deleted.
	}
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(list.Items, func(move v1alpha1.VolumeMove) bool { return tryName(&move) == name }), nil
}

func (c *Controller) countEnded(outcome v1alpha1.Phase) {
	if outcome == v1alpha1.Queued {
		outcome = v1alpha1.Canceled
	}
	c.Metrics.MovesEnded.WithLabelValues(strings.ToLower(string(outcome))).Inc()
}

func (c *Controller) count(context.Context) (time.Duration, error) {
	underWay := c.Moves.Keys(func(move *v1alpha1.VolumeMove) bool {
		return move.Status.Driver == c.View.Driver && move.Status.Phase.UnderWay()
	})
	c.Metrics.Moves.Set(float64(len(underWay)))
	return loop.ResyncPeriod, nil
}

// Planner returns the planner that the moves go by.
func (c *Controller) Planner() *plan.Planner { return c.planner }
