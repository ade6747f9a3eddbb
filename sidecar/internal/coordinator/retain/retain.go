// Package retain keeps the nodes that have data: autoscalers do not choose them, and their drains wait.
package retain

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"time"

	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/idle"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kept"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// Snapshots says where the driver's snapshots are.
type Snapshots interface {
	CountOn(node string) int
	// Listed reports whether the counts can be trusted yet.
	Listed() bool
	OnNodeChange(handle func(node string))
}

// Options are a Retainer's dependencies.
type Options struct {
	View  *state.View
	Nodes typedcorev1.NodeInterface
	// Snapshots is nil where RBAC hides them.
	Snapshots Snapshots
	// Idle is nil if there are no blockers.
	Idle    *idle.Pods
	Events  *events.Recorder
	Metrics *metrics.Cluster
	// Grace is how long a node must have been empty to be let go.
	Grace time.Duration
}

// A Retainer keeps the autoscalers' annotations on the nodes that have kept data, and blockers on those that hold their drains.
type Retainer struct {
	Options
	census *Census
	marker *kept.Marker
	survey loop.Task
	nodes  *loop.Loop[string]
	// unheld times the blockers that have lost their reason, and starting those that do not run.
	unheld, starting loop.Timers[string]
	replacements     *loop.Damper
}

const (
	// gather lets changes that come together share one look at a node, or one survey.
	gather = 500 * time.Millisecond
	// resync is how often the places and each node are looked at, although nothing has changed.
	resync = 5 * time.Minute
)

// New returns a retainer that follows o.View.
func New(o Options) *Retainer {
	r := &Retainer{Options: o, marker: kept.NewMarker(o.Nodes, o.View.Driver, o.Grace), replacements: loop.NewDamper(2, 30*time.Second)}
	r.census = NewCensus(o.View, r.snapshotsOn)
	r.census.Survey()
	r.survey = loop.NewTask(r.syncPlaces, loop.Options{})
	r.nodes = loop.New(r.syncNode, loop.Options{Name: "retain", Workers: 4, RetryStart: time.Second, RetryMax: time.Minute})

	o.View.Volumes.OnChange(func(old, current *model.Volume) {
		r.volumeChanged(old)
		r.volumeChanged(current)
	})
	o.View.Claims.OnChange(r.claimChanged)
	o.View.Nodes.OnChange(r.nodeChanged)
	o.View.Heartbeats.OnChange(r.heartbeatChanged)
	o.View.Classes.OnEach(func(*model.Class) { r.queueAll() })
	if o.Idle != nil {
		r.followBlockers()
	}
	if o.Snapshots != nil {
		o.Snapshots.OnNodeChange(r.queue)
	}
	return r
}

// Run keeps the annotations until ctx ends. They stay when it does.
func (r *Retainer) Run(ctx context.Context) { loop.All(ctx, r.survey.Run, r.nodes.Run) }

func (r *Retainer) snapshotsOn(node string) int {
	if r.Snapshots == nil {
		return 0
	}
	return r.Snapshots.CountOn(node)
}

func (r *Retainer) queue(node string) { r.nodes.AddAfter(node, gather) }

func (r *Retainer) queueAll() {
	for _, node := range r.View.Nodes.List() {
		r.queue(node.Name)
	}
}

func (r *Retainer) volumeChanged(pv *model.Volume) {
	if pv == nil || r.View.Origin(pv) == "" {
		return
	}
	nodes, surveyed := r.census.nodesAt(r.census.placeOf(pv))
	if !surveyed {
		r.survey.KickAfter(gather)
	}
	for _, node := range nodes {
		r.queue(node)
	}
}

// claimChanged notices a claim that is taken from its pod to be kept. Other changes show in its PV.
func (r *Retainer) claimChanged(old, current *model.Claim) {
	if old != nil && current != nil && old.Ephemeral != current.Ephemeral {
		r.volumeChanged(r.View.Volumes.Get(current.Volume))
	}
}

func (r *Retainer) nodeChanged(old, current *model.Node) {
	switch {
	case current == nil:
		r.marker.Forget(old.Name)
		r.queue(old.Name)
		r.survey.KickAfter(gather)
	case old == nil || !maps.Equal(old.Labels, current.Labels):
		r.queue(current.Name)
		r.survey.KickAfter(gather)
	case old.Drain != current.Drain || old.Cordoned != current.Cordoned:
		r.nodes.Add(current.Name)
	case !maps.Equal(old.Retention, current.Retention):
		r.queue(current.Name)
	}
}

func (r *Retainer) heartbeatChanged(old, current *model.Heartbeat) {
	switch {
	case current == nil:
	case old == nil || !maps.Equal(old.Segment, current.Segment):
		r.queue(current.Node)
		r.survey.KickAfter(gather)
	case !reflect.DeepEqual(old.Unclaimed, current.Unclaimed) || !reflect.DeepEqual(old.Audit, current.Audit):
		r.queue(current.Node)
	}
}

func (r *Retainer) syncPlaces(context.Context) (time.Duration, error) {
	for _, node := range r.census.Survey() {
		r.nodes.Add(node)
	}
	if !r.census.current() {
		return gather, nil // A PV came to a place just as the survey found that empty.
	}
	return resync, nil
}

func (r *Retainer) syncNode(ctx context.Context, name string) (time.Duration, error) {
	node := r.View.Nodes.Get(name)
	if node == nil {
		return 0, r.unblock(ctx, name)
	}
	// Each does its part even if the other fails.
	holdAgain, holdErr := r.syncHold(ctx, node)
	markAgain, markErr := r.marker.Sync(ctx, node, r.census.KeptOn(name), r.knowsAll(name))
	if node.Closed() {
		return loop.Sooner(loop.Sooner(holdAgain, markAgain), loop.ResyncPeriod), errors.Join(holdErr, markErr)
	}
	return cmp.Or(loop.Sooner(holdAgain, markAgain), resync), errors.Join(holdErr, markErr)
}

// knowsAll reports whether a node that seems empty is. A sidecar that is down cannot report volumes without a PV.
func (r *Retainer) knowsAll(node string) bool {
	if r.Snapshots != nil && !r.Snapshots.Listed() {
		return false
	}
	nothingToAdd := []placement.NodeState{placement.Serving, placement.Failing, placement.Foreign, placement.NoDriver}
	return slices.Contains(nothingToAdd, r.View.NodeState(node))
}
