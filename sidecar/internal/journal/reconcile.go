package journal

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A Result is what became of a record.
type Result int

const (
	// StillOpen records are still open: their claim is waiting for them, or a call is under way.
	StillOpen Result = iota
	// Published volumes have their PV.
	Published
	// Discarded volumes do not exist.
	Discarded
	// Kept volumes have no PV of ours, but may hold data or be another PV's.
	Kept
)

// CreatePV writes the PV of a volume that Create has made. From here on the
// volume may be in use, and is deleted only once that is ruled out.
func (j *Journal) CreatePV(ctx context.Context, name string) (Result, error) {
	defer j.Locks.Lock(name)()
	e, open := j.open.Get(name)
	switch {
	case !open || !e.Made:
		return StillOpen, ErrUnwanted
	case e.Sent:
		return j.reconcile(ctx, e)
	}
	e.promised = true
	j.open.Set(name, e)
	e.State = Publishing
	if err := j.put(e); err != nil {
		return StillOpen, err
	}
	return j.send(ctx, e)
}

func (j *Journal) send(ctx context.Context, e Entry) (Result, error) {
	created, err := j.Cluster.CreatePV(ctx, e.PV)
	if !client.Rejected(err) {
		e.Sent = true
		j.open.Set(e.Name(), e)
	}
	if err == nil {
		return j.published(e, created)
	}
	if apierrors.IsAlreadyExists(err) {
		// An earlier write of ours, or another node's PV for the same claim.
		if pv, err := j.Cluster.PV(ctx, e.Name()); err == nil && pv != nil {
			return j.yield(ctx, e, pv)
		}
	}
	return StillOpen, fmt.Errorf("create PV %s: %w", e.Name(), err)
}

// published hands a volume over from its record to the inventory, so that one of them always has it.
// A full disk does not hold that up: the inventory is written again from the PV.
func (j *Journal) published(e Entry, pv *corev1.PersistentVolume) (Result, error) {
	for _, namesake := range j.Inventory.NamesOf(e.VolumeID) {
		if namesake != e.Name() && !e.Stale {
			_ = j.Inventory.Forget(namesake) // The driver has given the ID out again, so that volume is gone.
		}
	}
	_ = j.Inventory.Remember(model.VolumeOf(pv).Creator, pv)
	return Published, j.close(e)
}

// Reconcile takes a record as far as it can go without its claim's turn. It does
// not wait for a call that is under way.
func (j *Journal) Reconcile(ctx context.Context, name string) (Result, error) {
	unlock, free := j.Locks.TryLock(name)
	if !free {
		return StillOpen, nil
	}
	defer unlock()
	e, open := j.open.Get(name)
	if !open || e.State == Copy {
		return StillOpen, nil
	}
	return j.reconcile(ctx, e)
}

// claimAndPV reads the claim first: once it is gone, no PV that appears can come into use.
func (j *Journal) claimAndPV(ctx context.Context, e Entry) (*model.Claim, *corev1.PersistentVolume, error) {
	claim, err := j.Cluster.Claim(ctx, e.Claim())
	if err != nil {
		return nil, nil, err
	}
	pv, err := j.Cluster.PV(ctx, e.Name())
	return claim, pv, err
}

func (j *Journal) reconcile(ctx context.Context, e Entry) (Result, error) {
	claim, pv, err := j.claimAndPV(ctx, e)
	if err != nil {
		return StillOpen, err
	}
	switch {
	case pv != nil:
		return j.yield(ctx, e, pv)
	case e.Stale && claim == nil:
		// A PV may have come and gone without the record's knowledge.
		return Kept, j.close(e)
	case claim != nil && claim.Volume == e.Name():
		return j.keepBound(ctx, e)
	case e.State == Discarding:
		return j.discard(ctx, e, nil, neverPublished)
	case e.Sent && claim != nil && claim.Volume == "":
		// The earlier write could still land and bind the claim, even if that has been
		// rescheduled. Only a PV under this name rules it out, so write ours again.
		return j.send(ctx, e)
	case e.Sent && !e.Deletable():
		// The PV may have come and gone. Under Delete, its finalizer would have held it for us.
		return Kept, j.close(e)
	case j.wants(claim):
		return StillOpen, nil
	}
	return j.discard(ctx, e, nil, neverPublished)
}

// keepBound reconciles a record whose claim was bound to a PV that is gone. Either
// someone forced the PV out, or claim and PV both went between the two reads.
func (j *Journal) keepBound(ctx context.Context, e Entry) (Result, error) {
	claim, err := j.Cluster.Claim(ctx, e.Claim())
	switch {
	case err != nil:
		return StillOpen, err
	case claim == nil:
		return j.reconcile(ctx, e)
	}
	return Kept, j.close(e)
}

// yield reconciles a record whose name a PV has taken.
func (j *Journal) yield(ctx context.Context, e Entry, pv *corev1.PersistentVolume) (Result, error) {
	v := model.VolumeOf(pv)
	ours := v.Creator == e.Node || v.Creator == j.Node
	sameVolume := e.VolumeID == "" || e.VolumeID == v.Handle
	if ours && sameVolume {
		return j.published(e, pv)
	}
	return j.discard(ctx, e, pv, neverPublished)
}

// Abandon deletes a volume that its claim may still want, unless its PV may exist.
func (j *Journal) Abandon(ctx context.Context, name string) error {
	defer j.Locks.Lock(name)()
	e, open := j.open.Get(name)
	if !open || e.Sent {
		return nil
	}
	e.State = Discarding
	e.Made = false
	j.open.Set(name, e)
	_, err := j.reconcile(ctx, e)
	return err
}

// Idle runs do unless a call for the volume is under way, and keeps calls away meanwhile.
func (j *Journal) Idle(name string, do func()) {
	if unlock, free := j.Locks.TryLock(name); free {
		defer unlock()
		do()
	}
}
