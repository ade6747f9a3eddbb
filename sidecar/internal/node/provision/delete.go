package provision

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/provision/library"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// An action is what the library has to do about a PV.
type action struct{ delete, addFinalizer, removeFinalizer bool }

func actionFor(pv *state.Volume) action {
	if pv == nil || pv.EveryNode {
		return action{}
	}
	return action{delete: pv.NeedsDelete(), addFinalizer: pv.NeedsFinalizer(), removeFinalizer: pv.NeedsFinalizerRemoved()}
}

func (p *Provisioner) volumeChanged(old, current *state.Volume) {
	if old != nil && (current == nil || current.UID != old.UID) {
		old = nil
	}
	if actionFor(current) == (action{}) {
		return
	}
	// An annotation may be the word that the gate was waiting for.
	if actionFor(current) != actionFor(old) || !maps.Equal(old.Object.Annotations, current.Object.Annotations) {
		p.volumes.Add(current.Name)
	}
}

// unattendedVolume reports whether a PV needs something that the library is not going to try.
func (p *Provisioner) unattendedVolume(pv *state.Volume) bool {
	return !p.library.Tracks(pv.UID) && actionFor(pv) != (action{})
}

// syncVolume enqueues a PV for the library if there is something to do and it is ours to do.
func (p *Provisioner) syncVolume(ctx context.Context, name string) (time.Duration, error) {
	pv := p.Local.Volumes.Get(name)
	if actionFor(pv) == (action{}) {
		return 0, nil
	}
	// The finalizer must outlast the record, which takes a PV's absence to mean that there never was one.
	if _, open := p.Journal.Get(name); open {
		p.records.Add(name)
		return 0, nil
	}
	if holds, err := p.Local.Holds(ctx, pv.Volume); err != nil || !holds {
		return 0, err
	}
	if pv.NeedsDelete() && !pv.Provisioned {
		p.warnNotProvisioned(pv)
		return 10 * time.Second, nil
	}
	p.library.EnqueueVolume(pv)
	return 0, nil
}

// ShouldDelete holds deletions back while the driver is away. Its return enqueues them again.
func (p *Provisioner) ShouldDelete(pv *corev1.PersistentVolume) bool {
	return p.Local.Driver.Up() && model.VolumeOf(pv).Provisioned
}

// Delete deletes a PV's volume. The library then removes the PV.
func (p *Provisioner) Delete(ctx context.Context, seen *corev1.PersistentVolume) error {
	defer p.Local.Locks.Lock(seen.Name)()
	// The watch may not have brought a last-minute switch to Retain.
	pv, err := p.Local.Live.PV(ctx, seen.Name)
	switch {
	case err != nil:
		return err
	case pv == nil || pv.UID != seen.UID || !model.VolumeOf(pv).NeedsDelete():
		return fmt.Errorf("%w: the PV is no longer due for deletion", library.ErrDone)
	}
	if err := p.checkDetached(ctx, pv.Name); err != nil {
		return err
	}

	held, err := p.Local.Owner(ctx, model.VolumeOf(pv))
	if err != nil {
		return err
	}
	// A secret that is gone, as with its namespace, must not keep the volume for ever.
	secrets, noSecret := p.deletionSecret(ctx, pv)
	err = p.Journal.Reclaim(ctx, pv, held, secrets)
	if errors.Is(err, journal.ErrKept) && justGivenUp(pv) {
		p.volumes.AddAfter(pv.Name, time.Second)
		return fmt.Errorf("%w: %w", library.ErrDone, err)
	}
	if err != nil {
		if pv.Spec.NodeAffinity == nil && !errors.Is(err, journal.ErrKept) {
			err = fmt.Errorf("%w; if the driver has made the volume again on another node, "+
				"delete it there with the driver's tools, and remove this PV's finalizer", err)
		}
		return errors.Join(err, noSecret)
	}
	p.Capacity.Freed()
	return nil
}

// justGivenUp reports whether a PV is a move's own, and was Released so lately
// that the other copy's node may be yet to vouch for it.
func justGivenUp(pv *corev1.PersistentVolume) bool {
	const vouchTime = 15 * time.Second
	released := pv.Status.LastPhaseTransitionTime
	return model.VolumeOf(pv).StandsIn() && released != nil && time.Since(released.Time).Abs() < vouchTime
}

func (p *Provisioner) deletionSecret(ctx context.Context, pv *corev1.PersistentVolume) (map[string]string, error) {
	var parameters map[string]string
	if class := p.Local.Class(model.VolumeOf(pv).Class); class != nil {
		parameters = class.Parameters
	}
	ref, err := volume.DeletionSecret(pv, parameters)
	if err != nil {
		return nil, err
	}
	return p.Local.Live.Secret(ctx, ref)
}

// checkDetached fails while a VolumeAttachment names the PV. They cannot be
// selected by PV or by node, so this reads them all, and keeps none.
func (p *Provisioner) checkDetached(ctx context.Context, pv string) error {
	if !p.Local.Driver.Can.Attach {
		return nil
	}
	nodes := cache.New(p.Local.API.StorageV1().VolumeAttachments(), cache.Selector{}, func(a *storagev1.VolumeAttachment) *string {
		if name := a.Spec.Source.PersistentVolumeName; name != nil && *name == pv {
			return new(a.Spec.NodeName)
		}
		return nil
	})
	if err := nodes.Load(ctx); err != nil {
		return fmt.Errorf("list VolumeAttachments: %w", err)
	}
	if attached := nodes.List(); len(attached) > 0 {
		return fmt.Errorf("persistentvolume %s is still attached to node %s", pv, *attached[0])
	}
	return nil
}
