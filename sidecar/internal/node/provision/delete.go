package provision

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v10/controller"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// A chore is what the library has to do about a PV.
type chore struct{ delete, addFinalizer, removeFinalizer bool }

func choreOf(pv *state.Volume) chore {
	if pv == nil || pv.EveryNode {
		return chore{}
	}
	return chore{pv.Doomed(), pv.Unprotected(), pv.Reprieved()}
}

func (p *Provisioner) volumeChanged(old, current *state.Volume) {
	if old != nil && (current == nil || current.UID != old.UID) {
		p.admitted.Delete(old.Name)
		p.withLibrary.Delete(old.UID)
		p.unowned.Delete(old.UID)
		old = nil
	}
	if choreOf(current) != (chore{}) && (choreOf(current) != choreOf(old) || old.Object.Annotations[names.Replaces] != current.Object.Annotations[names.Replaces]) {
		p.volumes.Add(current.Name)
	}
}

// unattendedVolume reports whether a PV needs something that the library is not going to try.
func (p *Provisioner) unattendedVolume(pv *state.Volume) bool {
	_, attended := p.withLibrary.Get(pv.UID)
	return !attended && choreOf(pv) != (chore{})
}

// syncVolume admits a PV to the library if there is something to do and it is ours to do.
func (p *Provisioner) syncVolume(ctx context.Context, name string) (time.Duration, error) {
	pv := p.Local.Volumes.Get(name)
	if choreOf(pv) == (chore{}) {
		return 0, nil
	}
	// The finalizer must outlast the record, which takes a PV's absence to mean that there never was one.
	if _, open := p.Journal.Get(name); open {
		p.records.Add(name)
		return 0, nil
	}
	if holds, err := p.Local.Holds(ctx, pv.Volume); err != nil {
		return 0, err
	} else if !holds {
		return p.warnIfUnowned(ctx, pv)
	}
	if pv.Doomed() && !pv.Provisioned {
		p.Events.WarnOnce(pv.Subject(), names.VolumeFailedDelete,
			"This PV was not made by a provisioner, so its data is kept. To have it deleted, annotate the PV with %s=%s.", names.ProvisionedBy, pv.Driver)
		return 10 * time.Second, nil
	}
	p.admitted.Set(name, pv.UID)
	p.library.volumes.offer(pv.Object)
	return 0, nil
}

// warnIfUnowned does the coordinator's job where there is none: it says so if no
// node is going to delete a released volume. Its owner gets the grace to do that first.
func (p *Provisioner) warnIfUnowned(ctx context.Context, pv *state.Volume) (time.Duration, error) {
	if p.Local.Routed || !pv.Doomed() {
		return 0, nil
	}
	if left := p.unowned.Left(pv.UID, p.Grace); left > 0 {
		return left, nil
	}
	held, err := p.Local.Owner(ctx, pv.Volume)
	if doubt := held.Doubt(pv.Volume); err == nil && doubt != "" {
		p.Events.WarnOnce(pv.Subject(), names.VolumeFailedDelete, "No node will delete this volume. %s", doubt)
	}
	p.unowned.Set(pv.UID, time.Now().Add(10*time.Minute))
	return 0, err
}

// admittedVolume is the library's view of the PVs.
func (p *Provisioner) admittedVolume(name string) (any, bool) {
	pv := p.Local.Volumes.Get(name)
	if uid, admitted := p.admitted.Get(name); !admitted || pv == nil || pv.UID != uid {
		return nil, false
	}
	return pv.Object, true
}

// ShouldDelete holds deletions back while the driver is away. Its return offers them again.
func (p *Provisioner) ShouldDelete(_ context.Context, pv *corev1.PersistentVolume) bool {
	p.withLibrary.Delete(pv.UID) // If it is turned away here, the library forgets it.
	return !p.draining.Load() && p.Local.Driver.Up() && model.VolumeOf(pv).Provisioned
}

// Delete deletes a PV's volume. The library then removes the PV.
func (p *Provisioner) Delete(ctx context.Context, seen *corev1.PersistentVolume) error {
	defer p.begin()()
	p.withLibrary.Set(seen.UID, true)
	defer p.Local.Locks.Lock(seen.Name)()
	// The watch may not have brought a last-minute switch to Retain.
	pv, err := p.Journal.Cluster.PV(ctx, seen.Name)
	switch {
	case err != nil:
		return err
	case pv == nil || pv.UID != seen.UID || !model.VolumeOf(pv).Doomed():
		p.withLibrary.Delete(seen.UID)
		return &controller.IgnoredError{Reason: "the PV is no longer due for deletion"}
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
	if err := p.Journal.Reclaim(ctx, pv, held, secrets); err != nil {
		if pv.Spec.NodeAffinity == nil && !errors.Is(err, journal.ErrKept) {
			err = fmt.Errorf("%w; if the driver has made the volume again on another node, delete it there with the driver's tools, and remove this PV's finalizer", err)
		}
		return errors.Join(err, noSecret)
	}
	p.Room.Freed()
	return nil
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
	return volume.ReadSecret(ctx, p.Local.API.CoreV1(), ref)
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
