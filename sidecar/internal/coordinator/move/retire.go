package move

import (
	"context"
	"fmt"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A retirer has the volumes that claims have left deleted, once no snapshot or clone needs them.
type retirer struct {
	Options
	volumes *loop.Loop[string]
	// looks paces the search for a volume's snapshots, which may stay for months.
	looks *loop.Damper
}

func newRetirer(o Options) *retirer {
	r := &retirer{Options: o, looks: loop.NewDamper(1, 10*time.Minute)}
	r.volumes = loop.New(r.sync, loop.Options{RetryStart: time.Second, RetryMax: time.Minute})
	o.View.Volumes.OnEach(func(pv *model.Volume) {
		if pv.RetiredFrom() != "" && pv.Driver == o.View.Driver {
			r.volumes.Add(pv.Name)
		}
	})
	return r
}

func (r *retirer) sync(ctx context.Context, name string) (time.Duration, error) {
	pv := r.View.Volumes.Get(name)
	if pv == nil || pv.RetiredFrom() == "" || !pv.Released {
		return 0, nil
	}
	namespace, claim, _ := strings.Cut(pv.RetiredFrom(), "/")
	if r.View.BeingCopied(model.Source{Kind: model.FromClaim, Namespace: namespace, Name: claim}) {
		return time.Second, nil
	}
	if err := r.looks.Check(pv.UID); err != nil {
		return 0, err
	}
	if snapshots, err := r.snapshotsOf(ctx, pv); err != nil {
		return 0, err
	} else if snapshots > 0 {
		r.warnKeptForSnapshots(pv, snapshots)
		r.looks.Count(pv.UID)
		return 0, r.looks.Check(pv.UID)
	}
	patch := client.Patch(client.Fields{
		"metadata": client.Fields{"resourceVersion": pv.ResourceVersion, "annotations": client.Fields{names.Retired: nil}},
		"spec":     client.Fields{"persistentVolumeReclaimPolicy": corev1.PersistentVolumeReclaimDelete},
	})
	_, err := r.API.CoreV1().PersistentVolumes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return 0, client.Failure(err, "have PV "+name+" deleted")
}

// snapshotsOf counts, by a live list, the contents that were taken of a volume on its node.
func (r *retirer) snapshotsOf(ctx context.Context, pv *model.Volume) (int, error) {
	node := r.View.Owner(pv).Node
	contents := cache.New(r.Sources.Snapshots.VolumeSnapshotContents(), cache.Selector{}, func(object *snapshotv1.VolumeSnapshotContent) *model.Content {
		if c := model.ContentOf(object); c.Driver == pv.Driver && c.VolumeHandle == pv.Handle && (c.Node == "" || node == "" || c.Node == node) {
			return c
		}
		return nil
	})
	if err := contents.Load(ctx); err != nil && !apierrors.IsNotFound(err) {
		return 0, fmt.Errorf("list VolumeSnapshotContents: %w", err)
	}
	return contents.Len(), nil
}
