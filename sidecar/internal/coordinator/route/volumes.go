package route

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// needsNode reports whether a PV's node has something to do about it. Other PVs
// of external-provisioner's stay unlabelled, so that an upgrade writes to none.
func (r *Router) needsNode(pv *model.Volume) bool {
	return pv.Driver == r.View.Driver && (pv.Doomed() || pv.Reprieved() || pv.Unprotected())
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

	home := r.View.Home(pv)
	if home == "" && pv.Doomed() && (pv.Creator == "" || r.View.Nodes.Get(pv.Creator) != nil) {
		r.Events.WarnOnce(pv.Subject(), names.VolumeFailedDelete,
			"The PV's node affinity does not single out the node that holds its volume, so no node will delete it.")
	}
	if r.View.Heartbeat(home) == nil || pv.Route == names.Route(home) {
		return 0, nil
	}
	// Old releases of external-provisioner left every PV without its finalizer.
	if pv.Route == "" && pv.Unprotected() && !r.trickle.Allow() {
		return time.Second + rand.N(time.Duration(r.needy.Count(all))*time.Second+1), nil
	}
	_, err := r.Writer.RouteVolume(ctx, pv, names.Route(home))
	return 0, err
}

// syncEveryNodeVolume keeps the PV visible to all nodes. After a switch to
// Retain it keeps the finalizer until each of them knows, as one that missed the
// switch would take the PV's removal for leave to delete its copy.
func (r *Router) syncEveryNodeVolume(ctx context.Context, pv *model.Volume) error {
	if pv.Route != names.RouteToAll {
		_, err := r.Writer.RouteVolume(ctx, pv, names.RouteToAll)
		return err
	}
	if pv.Reprieved() && !r.View.WouldDeleteCopy(pv.Name) {
		return volume.SetFinalizer(ctx, r.Client.CoreV1(), pv, false)
	}
	return nil
}
