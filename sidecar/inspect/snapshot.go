package inspect

import (
	"context"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// ExplainSnapshot explains a VolumeSnapshot.
func (i *Inspector) ExplainSnapshot(ctx context.Context, namespace, name string) (Explanation, error) {
	object, err := i.cluster.Sources.Snapshots.VolumeSnapshots(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return Explanation{}, err
	}
	status := ptr.Deref(object.Status, snapshotv1.VolumeSnapshotStatus{})
	c := diagnosis.SnapshotCase{
		Name: name, Age: time.Since(object.CreationTimestamp.Time), Failure: ptr.Deref(ptr.Deref(status.Error, snapshotv1.VolumeSnapshotError{}).Message, ""),
		Bound: status.BoundVolumeSnapshotContentName != nil, Ready: ptr.Deref(status.ReadyToUse, false),
	}
	q := i.inquire()
	if c.Bound {
		err = q.addContent(ctx, &c, *status.BoundVolumeSnapshotContentName)
	}
	if q.forbidden(err, "the snapshot's content, and the cluster's Nodes") {
		c.Blind, err = true, nil
	}
	if err != nil {
		return Explanation{}, err
	}
	return q.explanation("volumesnapshot", namespace, name, c.Finding()), nil
}

func (q *inquiry) addContent(ctx context.Context, c *diagnosis.SnapshotCase, name string) error {
	bound, err := q.cluster.Sources.Snapshots.VolumeSnapshotContents().Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	content := model.ContentOf(bound)
	s, err := q.stateFor(ctx, content.Driver)
	if err != nil {
		return err
	}
	c.Cluster, c.Content = s.known, content
	c.PV, err = q.cluster.Sources.VolumeOf(ctx, content)
	if c.PV == nil && content.Node == "" {
		c.PV = s.OnlyVolumeWith(content.VolumeHandle)
	}
	return err
}
