package lostnode

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// remove takes each volume a step further: first its claim goes and then, once
// that is Released, the PV.
func (r *Recoverer) remove(ctx context.Context, volumes []*model.Volume) (errs error) {
	// A node that has returned or found the disk may not show in the view yet.
	live := state.New(r.View.Options)
	if err := (cache.Set{live.Nodes, live.Heartbeats}).Load(ctx); err != nil {
		return fmt.Errorf("list nodes and heartbeats: %w", err)
	}
	for _, seen := range volumes {
		pv, err := r.confirm(ctx, seen, live)
		switch {
		case pv == nil:
		case pv.Released:
			err = r.removeVolume(ctx, pv)
		default:
			err = r.removeClaim(ctx, pv)
		}
		errs = errors.Join(errs, err)
	}
	return errs
}

// confirm repeats every check on live objects. It returns nil if one fails.
func (r *Recoverer) confirm(ctx context.Context, seen *model.Volume, live *state.View) (*model.Volume, error) {
	class, err := r.Client.StorageV1().StorageClasses().Get(ctx, seen.Class, metav1.GetOptions{})
	if err != nil {
		return nil, client.Failure(err, "read class "+seen.Class)
	}
	object, err := client.Live{API: r.Client.CoreV1()}.PV(ctx, seen.Name)
	if object == nil {
		return nil, err
	}
	pv := model.VolumeOf(object)
	returned := live.Nodes.Get(pv.Creator) != nil || live.Owner(pv).Status != owner.Lost
	samePV := pv.UID == seen.UID && pv.Class == seen.Class
	confirmed := samePV && !returned && expendable(pv, model.ClassOf(class))
	if !confirmed || !r.Leading() {
		return nil, nil
	}
	return pv, nil
}

func (r *Recoverer) removeClaim(ctx context.Context, pv *model.Volume) error {
	c := r.claimOf(pv)
	switch {
	case c != nil && c.Terminating && c.Snapshotting:
		// The snapshot will never be taken, and would hold the claim for ever.
		patch := client.Patch(client.Fields{"metadata": client.Fields{
			"uid":                                 c.UID,
			"$deleteFromPrimitiveList/finalizers": []string{names.SnapshotSourceFinalizer},
		}})
		_, err := r.Client.CoreV1().PersistentVolumeClaims(c.Namespace).Patch(ctx, c.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{})
		return client.Failure(err, "free claim "+c.Key()+" from its snapshot")
	case c == nil || c.Terminating:
		return nil
	}
	err := r.Client.CoreV1().PersistentVolumeClaims(c.Namespace).Delete(ctx, c.Name, client.Unchanged(c.UID, c.ResourceVersion))
	if apierrors.IsConflict(err) || (err == nil && c.Snapshotting) {
		r.scan.KickAfter(gather)
	}
	if err == nil {
		r.warnClaimDeleted(c, pv)
	}
	return client.Failure(err, "delete claim "+c.Key())
}

func (r *Recoverer) removeVolume(ctx context.Context, pv *model.Volume) error {
	if err := r.restartPods(ctx, pv); err != nil {
		return err
	}
	if pv.Terminating && !pv.Finalized {
		return nil
	}
	landed, err := client.Live{API: r.Client.CoreV1()}.RemovePV(ctx, pv)
	if landed && r.Events.First(pv.Subject(), "removed") {
		r.Metrics.LostVolumes.Inc()
		r.warnPVRemoved(pv)
	}
	return err
}

// restartPods deletes the pending StatefulSet pods that wait for the PV's claim,
// now that it is gone. Their controller makes claims only when it makes or revisits a pod.
func (r *Recoverer) restartPods(ctx context.Context, pv *model.Volume) (errs error) {
	if c := r.View.Claims.Get(pv.Claim); c != nil && c.Volume != pv.Name {
		return nil // It has been recreated.
	}
	for _, pod := range r.View.PodsMounting(pv.Claim) {
		if pod.Replaceable && pod.Node == "" {
			err := r.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *metav1.NewPreconditionDeleteOptions(string(pod.UID)))
			errs = errors.Join(errs, client.Failure(err, "delete pod "+pod.Name))
		}
	}
	return errs
}
