package datasource

import (
	"context"
	"fmt"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Dependents counts, by live lists, the snapshots that may depend on a volume on a node. Some drivers' snapshots die
// with their volume. One that names no volume, as after a backup tool has imported it, may be of any.
func (c Client) Dependents(ctx context.Context, pv *model.Volume, node string) (count int, err error) {
	mayDepend := func(object *snapshotv1.VolumeSnapshotContent) *model.Content {
		content := model.ContentOf(object)
		ofVolume := content.VolumeHandle == pv.Handle || content.VolumeHandle == ""
		elsewhere := content.Node == "" && content.NotedNode != "" && content.NotedNode != node
		if content.Driver != pv.Driver || !ofVolume || elsewhere {
			return nil
		}
		return content
	}
	onNode := labels.Set{names.SnapshotNode: names.Route(node)}.String()
	onNone := "!" + names.SnapshotNode
	for _, selector := range []string{onNode, onNone} {
		contents := cache.New(c.Snapshots.VolumeSnapshotContents(), cache.Selector{Labels: selector}, mayDepend)
		if err := contents.Load(ctx); err != nil && !apierrors.IsNotFound(err) {
			return 0, fmt.Errorf("list VolumeSnapshotContents: %w", err)
		}
		count += contents.Len()
	}
	return count, nil
}
