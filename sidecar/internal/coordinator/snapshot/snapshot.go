// Package snapshot sends each VolumeSnapshotContent to the node that has its volume, by the label that
// csi-snapshotter selects by in node mode. The snapshot controller sets that label only under a flag that is seldom on.
package snapshot

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Options are a Router's dependencies.
type Options struct {
	View    *state.View
	Sources datasource.Client
	// Watch serves the long-lived watch.
	Watch  snapshotclient.VolumeSnapshotContentInterface
	Events *events.Recorder
	// Grace is how long a node has to take a snapshot up, and LostGrace how long it must be absent to count as lost.
	Grace, LostGrace time.Duration
	// Leading reports whether we have been in touch with the API server all along.
	Leading func() bool
}

// A Router labels a driver's contents, and says why when it cannot.
type Router struct {
	Options
	contents         *cache.Cache[model.Content]
	onNode, byHandle *cache.Index[model.Content]
	queue            *loop.Loop[string]
	// inUse receives a value when a claim shows that snapshots are being taken.
	inUse chan struct{}
	// noAPI says that the cluster had no snapshot API at the last look.
	noAPI atomic.Bool

	// volumes holds the name of the PV that each content was taken of, or "" if it has none.
	volumes         loop.Map[string, string]
	untaken, absent loop.Timers[string]
	repeats         *loop.Damper
}

// New returns a router that follows o.View.
func New(o Options) *Router {
	r := &Router{Options: o, inUse: make(chan struct{}, 1), repeats: loop.NewDamper(3, 5*time.Minute)}
	r.contents = cache.New(o.Watch, cache.Selector{}, func(content *snapshotv1.VolumeSnapshotContent) *model.Content {
		if content.Spec.Driver != o.View.Driver {
			return nil
		}
		return model.ContentOf(content)
	})
	r.onNode = r.contents.IndexBy(func(c *model.Content) string { return c.Node })
	r.byHandle = r.contents.IndexBy(func(c *model.Content) string { return state.When(c.Node != "", c.SnapshotHandle) })
	r.queue = loop.New(r.sync, loop.Options{Name: "snapshots", Workers: 4, RetryStart: time.Second, RetryMax: 5 * time.Minute})
	r.queue.Resync(func() []string { return r.contents.Keys(r.unserved) })

	r.contents.OnEach(func(c *model.Content) { r.queue.Add(c.Name) })
	o.View.Nodes.OnChange(r.nodeChanged)
	o.View.Claims.OnChange(r.claimChanged)
	return r
}

func (r *Router) nodeChanged(old, current *model.Node) {
	switch {
	case old == nil:
		r.absent.Delete(current.Name)
	case current == nil:
		for _, c := range r.onNode.Get(old.Name) {
			r.queue.Add(c.Name)
		}
	}
}

func (r *Router) claimChanged(old, current *model.Claim) {
	was := old != nil && old.Snapshotting
	is := current != nil && current.Snapshotting
	if is && !was {
		select {
		case r.inUse <- struct{}{}:
		default:
		}
	}
}

// Run routes until ctx ends. The snapshot API may be installed, or removed, at any time.
func (r *Router) Run(ctx context.Context) { loop.All(ctx, r.queue.Run, r.followContents) }

// followContents runs the cache of contents whenever the cluster has the snapshot API.
func (r *Router) followContents(ctx context.Context) {
	for r.awaitAPI(ctx) {
		installed, stop := context.WithCancel(ctx)
		loop.All(installed, r.contents.Run, func(ctx context.Context) {
			defer stop()
			r.awaitRemoval(ctx)
		})
	}
}

// awaitRemoval returns once the snapshot API is gone, or ctx ends.
func (r *Router) awaitRemoval(ctx context.Context) {
	for loop.Pause(ctx, loop.ResyncPeriod) {
		if apierrors.IsNotFound(r.contents.Trouble(0)) {
			return
		}
	}
}

// apiRecheck keeps a cluster without snapshots nearly free of requests. The first snapshot cuts it short.
const apiRecheck = 5 * time.Minute

// awaitAPI returns true once contents can be listed, and false if ctx ends.
func (r *Router) awaitAPI(ctx context.Context) bool {
	for ctx.Err() == nil {
		_, err := r.Sources.Snapshots.VolumeSnapshotContents().List(ctx, metav1.ListOptions{Limit: 1})
		r.noAPI.Store(apierrors.IsNotFound(err))
		if !apierrors.IsNotFound(err) {
			return true // The cache deals with any other error.
		}
		select {
		case <-ctx.Done():
		case <-r.inUse:
		case <-time.After(apiRecheck):
		}
	}
	return false
}

func (r *Router) unserved(c *model.Content) bool {
	return !c.Answered || r.View.Nodes.Get(c.Node) == nil
}

func (r *Router) sync(ctx context.Context, name string) (time.Duration, error) {
	c := r.contents.Get(name)
	if c == nil {
		r.volumes.Delete(name)
		r.untaken.Delete(name)
		return 0, nil
	}
	fullyMarked := c.NotedNode == c.Node && (c.Class != "" || c.VolumeHandle == "")
	if fullyMarked && !r.unserved(c) {
		r.untaken.Delete(name)
		return 0, nil
	}
	pv, err := r.volumeOf(ctx, c)
	if err != nil {
		return 0, err
	}
	found := diagnosis.Content(r.View, c, pv)
	if twin := r.byHandle.Any(c.SnapshotHandle); found.Node == "" && c.Node == "" && twin != nil {
		found = diagnosis.Content(r.View, twin, nil) // A backup tool has imported a snapshot that we know already.
	}
	if marks := r.marks(c, found.Node, pv); len(marks) > 0 {
		return 0, r.patch(ctx, c, marks)
	}
	return r.announce(ctx, c, found)
}

// announce says what keeps a content that has all its marks from being served, and writes it off if its node is lost.
func (r *Router) announce(ctx context.Context, c *model.Content, found diagnosis.ContentFinding) (time.Duration, error) {
	if found.Cause == "" && !c.Answered {
		if left := r.untaken.Left(c.Name, r.Grace); left > 0 {
			return left, nil
		}
		found = diagnosis.Untaken(c.Node)
	}
	// A snapshot that has no label and works all the same is served by something else.
	if found.Cause != "" && (c.Node != "" || !c.Answered) {
		r.Events.WarnOnce(c.Subject(), names.SnapshotUnserved, "The snapshot cannot be taken, restored or deleted. %s %s", found.Cause, found.Advice)
	}
	if found.Gone {
		return r.writeOff(ctx, c)
	}
	return 0, nil
}

// volumeOf returns the PV that a content was taken of, or nil. Handles may repeat across nodes, so the snapshot's claim goes first.
func (r *Router) volumeOf(ctx context.Context, c *model.Content) (*model.Volume, error) {
	if name, known := r.volumes.Get(c.Name); known || c.VolumeHandle == "" {
		return r.View.Volumes.Get(name), nil
	}
	pv, err := r.Sources.VolumeOf(ctx, c)
	if err != nil {
		return nil, err
	}
	if pv == nil && c.Node == "" {
		pv = r.View.OnlyVolumeWith(c.VolumeHandle)
	}
	r.volumes.Set(c.Name, ptr.Deref(pv, model.Volume{}).Name)
	return pv, nil
}

// marks returns what a content lacks: its node, also as an annotation, and for when that is lost, the class of its volume.
func (*Router) marks(c *model.Content, node string, pv *model.Volume) client.Fields {
	marks, notes := client.Fields{}, client.Fields{}
	if node != "" && node != c.Node {
		marks["labels"] = client.Fields{names.SnapshotNode: node}
	}
	if node != "" && node != c.NotedNode {
		notes[names.SourceNode] = node
	}
	if pv != nil && pv.Class != "" && c.Class == "" {
		notes[names.SourceClass] = pv.Class
	}
	if len(notes) > 0 {
		marks["annotations"] = notes
	}
	return marks
}

func (r *Router) patch(ctx context.Context, c *model.Content, metadata client.Fields) error {
	if err := r.repeats.Check(c.Name); err != nil {
		return err
	}
	r.repeats.Count(c.Name)
	klog.FromContext(ctx).V(2).Info("Marking a snapshot", "content", c.Name, "marks", metadata)
	metadata["resourceVersion"] = c.ResourceVersion
	err := client.Merge(ctx, r.Sources.Snapshots.VolumeSnapshotContents(), c.Name, client.Fields{"metadata": metadata})
	if client.Rejected(err) {
		r.Events.WarnOnce(c.Subject(), names.SnapshotUnserved, "The API server refuses the write to content %s that sends it to its node: %v", c.Name, err)
	}
	return client.Failure(err, "write VolumeSnapshotContent "+c.Name)
}

// writeOff lets a content that has been deleted go without its lost node, if the class of its volume allows the same for claims.
func (r *Router) writeOff(ctx context.Context, c *model.Content) (time.Duration, error) {
	left := r.absent.Left(c.Node, r.LostGrace)
	class := r.View.Class(c.Class)
	classAllows := class != nil && class.DeletesOnNodeLoss
	if !c.AwaitsDeletion() || !classAllows || r.diskReported(c.Node) {
		return 0, nil
	}
	if left > 0 || !r.Leading() {
		return left, nil
	}
	if c.Node != "" {
		if _, err := r.Sources.Core.Nodes().Get(ctx, c.Node, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return 0, err
		}
	}
	klog.FromContext(ctx).Info("Letting a deleted snapshot go, as its node is lost", "content", c.Name, "node", c.Node)
	others := slices.DeleteFunc(slices.Clone(c.Finalizers), func(f string) bool { return f == names.ContentFinalizer })
	return 0, r.patch(ctx, c, client.Fields{"finalizers": others})
}

// diskReported reports whether a live node has volumes that were once on the named one.
func (r *Router) diskReported(node string) bool {
	return slices.ContainsFunc(r.View.Heartbeats.List(), func(h *model.Heartbeat) bool {
		return h.Unclaimed != nil && slices.Contains(h.Unclaimed.Nodes, node) && r.View.Nodes.Get(h.Node) != nil
	})
}
