// Package diagnose reports what only a view of the whole cluster shows: volumes
// without PVs, nodes that cannot be told apart, mistyped annotations, and claims and
// pods that wait too long. It changes nothing.
package diagnose

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"time"

	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// reportLag lets a node's report and the PVs that it speaks of both arrive.
	reportLag = 2 * time.Second
	reminder  = 10 * time.Minute
)

// Options are a Diagnoser's dependencies.
type Options struct {
	View    *state.View
	API     typedcorev1.EventsGetter
	Events  *events.Recorder
	Metrics *metrics.Cluster
	// Grace is how long a claim may be pending before it counts as waiting.
	Grace time.Duration
}

// A Diagnoser emits warnings and sets gauges.
type Diagnoser struct {
	Options
	nodes, classes  *loop.Loop[string]
	claims, volumes *loop.Loop[string]
	stalls          *findings.Stalls
	// eventsForbidden ends the asking, as each refusal has the process review its permissions.
	eventsForbidden bool
}

// New returns a diagnoser that follows o.View.
func New(o Options) *Diagnoser {
	w := &Diagnoser{Options: o}
	w.nodes = loop.New(w.syncNode, loop.Options{})
	w.classes = loop.New(w.syncClass, loop.Options{})
	w.followAnnotations()
	w.stalls = &findings.Stalls{
		WaitsFor: func(c *model.Claim) string { return diagnosis.WaitsFor(o.View, c) },
		Claims:   o.View.Unbound, Grace: o.Grace, Events: o.Events, Count: o.Metrics.WaitingClaims.Set,
	}
	o.View.Classes.OnEach(func(class *model.Class) { w.classes.Add(class.Name) })
	o.View.Heartbeats.OnChange(w.heartbeatChanged)
	o.View.Nodes.OnChange(w.nodeChanged)
	o.View.Volumes.OnChange(w.volumeChanged)
	return w
}

func (w *Diagnoser) heartbeatChanged(old, current *model.Heartbeat) {
	if old == nil || current == nil || !sameFindings(old, current) {
		w.nodes.AddAfter(cmp.Or(current, old).Node, reportLag)
	}
}

func sameFindings(a, b *model.Heartbeat) bool {
	return reflect.DeepEqual(a.Audit, b.Audit) && reflect.DeepEqual(a.Unclaimed, b.Unclaimed) && maps.Equal(a.Segment, b.Segment)
}

func (w *Diagnoser) nodeChanged(_, current *model.Node) {
	if current != nil {
		return
	}
	// What another node has reported may be the volumes of the one that has gone.
	for _, h := range w.View.Heartbeats.List() {
		if len(h.UnmatchedIDs()) > 0 {
			w.nodes.AddAfter(h.Node, reportLag)
		}
	}
}

func (w *Diagnoser) volumeChanged(old, current *model.Volume) {
	if unrouted(old) == unrouted(current) {
		return // Routed PVs come and go under their node's own eyes.
	}
	if creator := cmp.Or(current, old).Creator; w.View.Heartbeat(creator) != nil {
		w.nodes.AddAfter(creator, reportLag)
	}
}

func unrouted(pv *model.Volume) bool { return pv != nil && pv.Route == "" }

// Run watches until ctx ends.
func (w *Diagnoser) Run(ctx context.Context) {
	loop.All(ctx, w.nodes.Run, w.classes.Run, w.claims.Run, w.volumes.Run, w.stalls.Run, w.watchTroubles)
}

func (w *Diagnoser) syncNode(_ context.Context, node string) (time.Duration, error) {
	h := w.View.Heartbeat(node)
	if h == nil || h.Unrouted {
		w.Metrics.OrphanedVolumes.DeleteLabelValues(node)
		w.Metrics.MissingVolumes.DeleteLabelValues(node)
		return 0, nil
	}
	if twin := w.View.Twin(h); twin != "" {
		w.Events.WarnOnce(events.Node(node), names.SharedTopology, "%s", state.TwinWarning(h, twin))
	}
	w.View.Findings(h).Announce(node, w.Events, w.Metrics)
	return reminder, nil
}

func (w *Diagnoser) syncClass(_ context.Context, name string) (time.Duration, error) {
	class := w.View.Class(name)
	if class == nil || len(class.Problems) == 0 {
		return 0, nil
	}
	findings.AnnounceClass(w.Events, class)
	return reminder, nil
}
