package state

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// Sources returns where the claims' sources confine them to. An error says
// which source is not ready.
func (v *View) Sources(ctx context.Context, client datasource.Client, claims []*model.Claim) (sources []placement.Source, err error) {
	seen := sets.New[model.Source]()
	for _, c := range claims {
		class := v.Class(c.Class)
		confined := c.Source != nil && class != nil && !class.CopiesBetweenNodes
		if !confined || seen.Has(*c.Source) {
			continue
		}
		seen.Insert(*c.Source)
		node, err := v.locate(ctx, client, *c.Source)
		if err != nil {
			return nil, err
		}
		if node != "" {
			sources = append(sources, placement.Source{Source: *c.Source, Node: node})
		}
	}
	return sources, nil
}

// locate returns the node that a source can be copied on, or "" for any. However many claims wait
// for a source, a claim costs no request, and a snapshot one now and then. The node reads it live before it copies.
func (v *View) locate(ctx context.Context, client datasource.Client, source model.Source) (string, error) {
	if source.Kind == model.FromSnapshot {
		return v.locateSnapshot(ctx, client, source)
	}
	c := v.Claims.Get(cache.Key(source.Namespace, source.Name))
	switch {
	case c == nil:
		return "", fmt.Errorf("source %s: not found", source)
	case !c.Bound || v.Volumes.Get(c.Volume) == nil:
		return "", fmt.Errorf("source %s: it is not bound", source)
	}
	return v.where(datasource.Data{PV: v.Volumes.Get(c.Volume)})
}

func (v *View) where(data datasource.Data) (string, error) {
	return data.Where(func(pv *model.Volume) (owner.Owner, error) { return v.Owner(pv), nil })
}

// A snapshotLook is the answer for a snapshot. It stands the longer, the longer claims have been asking.
type snapshotLook struct {
	node         string
	err          error
	first, until time.Time
}

func (v *View) locateSnapshot(ctx context.Context, client datasource.Client, source model.Source) (string, error) {
	stored, _ := v.snapshots.Get(source)
	look, _ := stored.(snapshotLook)
	if time.Now().Before(look.until) {
		return look.node, look.err
	}
	look = snapshotLook{first: cmp.Or(look.first, time.Now())}
	look.node, look.err = v.readSnapshot(ctx, client, source)
	look.until = time.Now().Add(min(max(time.Since(look.first)/4, time.Second), loop.ResyncPeriod))
	v.snapshots.Set(source, look, 2*loop.ResyncPeriod)
	return look.node, look.err
}

// readSnapshot finds a snapshot's node with live reads.
func (v *View) readSnapshot(ctx context.Context, client datasource.Client, source model.Source) (string, error) {
	data, err := client.Find(ctx, source)
	if err != nil {
		return "", err
	}
	if data.PV == nil && data.Snapshot.Node == "" {
		data.PV = v.OnlyVolumeWith(data.Snapshot.VolumeHandle)
	}
	return v.where(data)
}
