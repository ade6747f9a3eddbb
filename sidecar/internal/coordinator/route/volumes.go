package route

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// needsNode reports whether a PV's node has something to do about it now. Other PVs
// of external-provisioner's are labelled by and by, so that an upgrade is no storm of writes.
func (r *Router) needsNode(pv *model.Volume) bool {
	return pv.Driver == r.View.Driver && (pv.NeedsDelete() || pv.NeedsFinalizerRemoved() || pv.NeedsFinalizer())
}

func (r *Router) syncVolume(ctx context.Context, name string) (time.Duration, error) {
	pv := r.View.Volumes.Get(name)
	if pv == nil || pv.Driver != r.View.Driver {
		return 0, nil
	}
	if pv.EveryNode {
		return 0, r.syncEveryNodeVolume(ctx, pv)
	}
	if pv.Route == "" && !r.needsNode(pv) {
		return 0, nil
	}

	held := r.View.Owner(pv)
	home := held.Node
	// A node that has only just gone may return, and package lostnode speaks once it has not.
	if awaited := held.Status == owner.Lost && r.View.Nodes.Get(pv.Creator) == nil; home == "" && pv.NeedsDelete() && !awaited {
		findings.AnnounceUnowned(r.Events, pv, held)
	}
	if r.View.Heartbeat(home) == nil || pv.Route == names.Route(home) {
		return 0, nil
	}
	// Old releases of external-provisioner left every PV without its finalizer.
	if pv.Route == "" && pv.NeedsFinalizer() && !r.finalizerRate.Allow() {
		return time.Second + rand.N(time.Duration(r.volumesInNeed.Count(all))*time.Second+1), nil
	}
	_, err := r.Writer.RouteVolume(ctx, pv, names.Route(home))
	return 0, err
}

// backfillRate is how many old PVs are labelled each second.
const backfillRate = 20

// backfill labels the PVs that external-provisioner made, so that their nodes see and remember them.
func (r *Router) backfill(ctx context.Context) (time.Duration, error) {
	if left := r.Grace - time.Since(r.started); left > 0 {
		return left, nil // The work that someone is waiting for goes first.
	}
	if len(r.backlog) == 0 {
		r.backlog = r.unrouted.Get(all)
	}
	ownerOf := r.View.Owners()
	for written := 0; len(r.backlog) > 0 && written < backfillRate; r.backlog = r.backlog[1:] {
		pv := r.View.Volumes.Get(r.backlog[0].Name)
		if pv == nil || pv.Route != "" {
			continue
		}
		if h := r.View.Heartbeat(ownerOf(pv).Node); h != nil && h.Journal != nil && !h.Unrouted {
			if _, err := r.Writer.RouteVolume(ctx, pv, names.Route(h.Node)); err != nil {
				r.backlog = r.backlog[1:] // One that is refused must not hold up the rest.
				return 0, err
			}
			written++
		}
	}
	if len(r.backlog) > 0 {
		return time.Second, nil
	}
	r.backlog = nil
	return 2 * loop.ResyncPeriod, nil
}

// syncEveryNodeVolume keeps the PV visible to all nodes. After a switch to
// Retain it keeps the finalizer until each of them knows, as one that missed the
// switch would take the PV's removal for leave to delete its copy.
func (r *Router) syncEveryNodeVolume(ctx context.Context, pv *model.Volume) error {
	if pv.Route != names.RouteToAll {
		_, err := r.Writer.RouteVolume(ctx, pv, names.RouteToAll)
		return err
	}
	if pv.NeedsFinalizerRemoved() && !r.View.WouldDeleteCopy(pv.Name) {
		return client.Live{API: r.Client.CoreV1()}.SetFinalizer(ctx, pv, false)
	}
	return nil
}
