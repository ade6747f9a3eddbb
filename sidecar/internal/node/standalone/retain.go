package standalone

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kept"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

const (
	// gather lets changes that come together share one look at the node.
	gather = 500 * time.Millisecond
	// snapshotRecheck is how long a count of the node's snapshots lasts, since they are not watched.
	snapshotRecheck = 5 * time.Minute
)

// A retainer keeps autoscalers from removing this node while it has data.
type retainer struct {
	*Sidecar
	marker *kept.Marker
	// snapshots is the count at the time of counted, which is zero if a kept volume has been here since.
	snapshots int
	counted   time.Time
	// mayChange says that the node has had a snapshot or any volume since then.
	mayChange bool
}

// Retainer returns the task that keeps the autoscalers' annotations on this node. It patches the Node.
func (s *Sidecar) Retainer() loop.Task {
	r := &retainer{Sidecar: s, marker: kept.NewMarker(s.Local.API.CoreV1().Nodes(), s.Local.Driver.Name, s.Grace)}
	task := loop.NewTask(r.sync, loop.Options{RetryStart: time.Second, RetryMax: time.Minute})
	s.Local.Volumes.OnEach(func(*state.Volume) { task.KickAfter(gather) })
	s.Local.Self.OnEach(func(*model.Node) { task.KickAfter(gather) })
	return task
}

func (r *retainer) sync(ctx context.Context) (time.Duration, error) {
	node := r.Local.Node()
	if node == nil {
		return 0, nil
	}
	volumes := r.volumesHere()
	data := kept.Count(volumes, r.Report())
	r.mayChange = r.mayChange || len(volumes) > 0
	if data.Lasting() {
		r.counted = time.Time{} // Snapshots are taken of volumes, so it is enough to look when the last of those has gone.
	} else {
		if err := r.recount(ctx); err != nil {
			return 0, err
		}
		data.Snapshots = r.snapshots
	}
	again, err := r.marker.Sync(ctx, node, data, r.Local.Driver.Up())
	return cmp.Or(again, loop.ResyncPeriod), err
}

// recount lists the snapshots if their number may have changed. A node with neither volumes nor snapshots cannot gain any.
func (r *retainer) recount(ctx context.Context) error {
	outdated := r.mayChange && time.Since(r.counted) >= snapshotRecheck
	if !r.counted.IsZero() && !outdated {
		return nil
	}
	count, err := r.countSnapshots(ctx)
	if err != nil {
		return err
	}
	r.snapshots = count
	r.counted = time.Now()
	r.mayChange = count > 0
	return nil
}

func (s *Sidecar) volumesHere() (volumes []kept.Volume) {
	here := s.Local.Here()
	for _, pv := range s.Local.Volumes.List() {
		if owner.MayHold(pv.Volume, here) {
			claim := modelOf(s.Local.Claims.Get(pv.Claim))
			volumes = append(volumes, kept.Volume{Volume: pv.Volume, Claim: claim, Class: s.Local.Class(pv.Class)})
		}
	}
	return volumes
}

func (s *Sidecar) countSnapshots(ctx context.Context) (int, error) {
	onNode := labels.Set{names.SnapshotNode: names.Route(s.Local.NodeName)}
	list, err := s.Sources.Snapshots.VolumeSnapshotContents().List(ctx, metav1.ListOptions{LabelSelector: onNode.String(), ResourceVersion: "0"})
	switch {
	case apierrors.IsNotFound(err), apierrors.IsForbidden(err):
		return 0, nil // The cluster has no snapshots, or this driver is not set up for them.
	case err != nil:
		return 0, fmt.Errorf("list the node's snapshots: %w", err)
	}
	foreign := func(c snapshotv1.VolumeSnapshotContent) bool { return c.Spec.Driver != s.Local.Driver.Name }
	return len(slices.DeleteFunc(list.Items, foreign)), nil
}
