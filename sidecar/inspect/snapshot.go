package inspect

import (
	"context"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/snapshot"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// ExplainSnapshot explains a VolumeSnapshot.
func (i *Inspector) ExplainSnapshot(ctx context.Context, namespace, name string) (Explanation, error) {
	object, err := i.cluster.Sources.Snapshots.VolumeSnapshots(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return Explanation{}, err
	}
	e, err := i.explainSnapshot(ctx, object)
	e.Object, e.Namespace = "volumesnapshot/"+name, namespace
	return e, err
}

func (i *Inspector) explainSnapshot(ctx context.Context, object *snapshotv1.VolumeSnapshot) (Explanation, error) {
	status, waited := ptr.Deref(object.Status, snapshotv1.VolumeSnapshotStatus{}), time.Since(object.CreationTimestamp.Time)
	failure := ptr.Deref(ptr.Deref(status.Error, snapshotv1.VolumeSnapshotError{}).Message, "")
	failed := stuck("SnapshotFailed", "Mend what the message names, and it is tried again.", "The last attempt at snapshot %s failed: %s", object.Name, failure)
	switch {
	case status.BoundVolumeSnapshotContentName != nil:
	case failure != "":
		return failed, nil
	case waited > survey.DefaultGrace:
		return stuck("NoSnapshotController", "Check that the cluster's snapshot controller is installed and running.", "Nothing has made a content for snapshot %s.", object.Name), nil
	default:
		return fine("Snapshotting", "Snapshot %s waits for the snapshot controller.", object.Name), nil
	}
	bound, err := i.cluster.Sources.Snapshots.VolumeSnapshotContents().Get(ctx, *status.BoundVolumeSnapshotContentName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return stuck("SnapshotFailed", "Delete the snapshot.", "The content of snapshot %s does not exist.", object.Name), nil
	} else if err != nil {
		return Explanation{}, err
	}
	content := model.ContentOf(bound)
	s, err := i.load(ctx, content.Driver)
	if err != nil {
		return Explanation{}, err
	}
	pv, err := i.cluster.Sources.VolumeOf(ctx, content)
	if pv == nil && content.Node == "" {
		pv = s.OnlyVolumeWith(content.VolumeHandle)
	}

	found, ready := snapshot.Diagnose(s.View, content, pv), ptr.Deref(status.ReadyToUse, false)
	unserved := func(f snapshot.Finding) Explanation {
		return stuck("SnapshotUnserved", f.Advice, "Snapshot %s cannot be taken, restored or deleted. %s", object.Name, f.Cause)
	}
	switch {
	case content.Node == "" && ready:
		return fine("SnapshotReady", "Snapshot %s is ready.", object.Name), err
	case found.Cause != "" && s.Heartbeats.Len() > 0:
		return unserved(found), err
	case failure != "":
		return failed, err
	case found.Node != content.Node && (waited > s.Grace || s.needsCoordinator()):
		return stuck("SnapshotNotRouted", "Run status, to see whether there is a coordinator and whether it may patch contents. Or give the snapshot controller --enable-distributed-snapshotting.",
			"Snapshot %s belongs on node %s, but its content lacks the label %s that sends it there.", object.Name, found.Node, names.SnapshotNode), err
	case ready:
		return fine("SnapshotReady", "Snapshot %s is ready, on node %s.", object.Name, found.Node), err
	case !content.Answered && content.Node != "" && waited > s.Grace:
		return unserved(snapshot.Untaken(content.Node)), err
	}
	return fine("Snapshotting", "Snapshot %s is being taken.", object.Name), err
}
