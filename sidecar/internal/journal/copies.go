package journal

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// An every-node PV does not say which nodes hold a copy, so the record of a
// copy stays open for as long as the copy exists.

// maxCopies keeps the list of copies within a heartbeat.
const maxCopies = 1000

// Copies returns the records of copies, sorted by name.
func (j *Journal) Copies() []Entry {
	return slices.DeleteFunc(j.Entries(), func(e Entry) bool { return e.State != Copy })
}

// Unfinished returns the records of ordinary volumes, sorted by name.
func (j *Journal) Unfinished() []Entry {
	return slices.DeleteFunc(j.Entries(), func(e Entry) bool { return e.State == Copy })
}

// MakeCopy records this node's copy of an every-node volume and has the driver
// make it, again if it has vanished.
func (j *Journal) MakeCopy(ctx context.Context, plan volume.Plan) (Entry, error) {
	want := Record{Plan: plan, State: Copy, Node: j.Node, Opened: time.Now().UTC()}
	defer j.Locks.Lock(want.Name())()

	e, open, err := j.resume(ctx, want)
	if err != nil {
		return Entry{}, err
	}
	if !open {
		if len(j.Copies()) >= maxCopies {
			return Entry{}, fmt.Errorf("%w: it has %d every-node volumes, which is the limit", ErrNoCapacity, maxCopies)
		}
		e = Entry{Record: want}
	}
	if err := j.make(ctx, e, open); err != nil {
		return Entry{}, err
	}
	made, _ := j.open.Get(want.Name())
	if made.VolumeID != e.VolumeID {
		return made, j.put(made)
	}
	return made, nil
}

// SetPolicy records a copy's reclaim policy, which the coordinator waits for after a switch to Retain.
func (j *Journal) SetPolicy(name string, policy corev1.PersistentVolumeReclaimPolicy) error {
	_, err := j.withCopy(name, func(e Entry) (Result, error) { return StillOpen, j.setPolicy(e, policy) })
	return err
}

func (j *Journal) setPolicy(e Entry, policy corev1.PersistentVolumeReclaimPolicy) error {
	if e.PV.Spec.PersistentVolumeReclaimPolicy == policy {
		return nil
	}
	e.PV = e.PV.DeepCopy()
	e.PV.Spec.PersistentVolumeReclaimPolicy = policy
	return j.put(e)
}

// A Testimony is what is known of how an every-node PV ended.
type Testimony int

const (
	// Pending means that a witness may yet come forward.
	Pending Testimony = iota
	// Reclaimed means that the PV was seen to go under the Delete policy.
	Reclaimed
	// Unwitnessed means that the PV may have gone under Retain.
	Unwitnessed
)

// ReconcileCopy deletes or keeps a copy whose PV is Released or gone, by live reads. The policy in
// the record is never enough to delete it: that may have been switched while this node was away.
func (j *Journal) ReconcileCopy(ctx context.Context, name string, ending func(Entry) (Testimony, error)) (Result, error) {
	return j.withCopy(name, func(e Entry) (Result, error) { return j.reconcileCopy(ctx, e, ending) })
}

func (j *Journal) reconcileCopy(ctx context.Context, e Entry, ending func(Entry) (Testimony, error)) (Result, error) {
	claim, pv, err := j.claimAndPV(ctx, e)
	if err != nil {
		return StillOpen, err
	}
	// The claim may have lost its annotation in time to get an ordinary volume, perhaps this very one.
	ordinary := claim != nil && !claim.EveryNode
	switch {
	case pv != nil && model.IsEveryNode(pv):
		return j.followPV(ctx, e, pv)
	case pv != nil && !ordinary:
		return Kept, j.close(e) // Someone has written a PV of their own for one of the copies.
	case pv != nil, ordinary && claim.Volume != e.Name():
		return j.discard(ctx, e, pv, neverPublished)
	case claim != nil:
		return StillOpen, nil
	}

	testimony, err := ending(e)
	switch {
	case err != nil, testimony == Pending:
		return StillOpen, err
	case testimony == Reclaimed:
		return j.discard(ctx, e, nil, copyReclaimed)
	}
	return Kept, j.close(e)
}

func (j *Journal) followPV(ctx context.Context, e Entry, live *corev1.PersistentVolume) (Result, error) {
	pv := model.VolumeOf(live)
	remembered, known := j.Inventory.Get(pv.Name)
	switch {
	case pv.NeedsDelete() && known && !remembered.Continues(live):
		return Kept, j.close(e) // It was restored from a backup, without its claim.
	case pv.NeedsDelete():
		return j.discard(ctx, e, nil, copyReclaimed)
	case e.VolumeID != "" && e.VolumeID != pv.Handle:
		return j.discard(ctx, e, nil, neverPublished)
	}
	return StillOpen, j.setPolicy(e, live.Spec.PersistentVolumeReclaimPolicy)
}

// rejectCopy reconciles a copy that the driver describes as other than was asked for.
func (j *Journal) rejectCopy(ctx context.Context, e Entry) (Result, error) {
	pv, err := j.Cluster.PV(ctx, e.Name())
	if err != nil {
		return StillOpen, err
	}
	if pv != nil && model.VolumeOf(pv).Handle == e.VolumeID {
		e.Made = true
		j.open.Set(e.Name(), e)
		return Published, nil
	}
	claim, err := j.Cluster.Claim(ctx, e.Claim())
	if err != nil {
		return StillOpen, err
	}
	if pv == nil && (claim == nil || claim.Volume != "") {
		return StillOpen, nil // With neither PV nor claim to show otherwise, it may have had a PV.
	}
	return j.discard(ctx, e, pv, neverPublished)
}

func (j *Journal) withCopy(name string, do func(Entry) (Result, error)) (Result, error) {
	defer j.Locks.Lock(name)()
	if e, open := j.open.Get(name); open && e.State == Copy {
		return do(e)
	}
	return StillOpen, nil
}
