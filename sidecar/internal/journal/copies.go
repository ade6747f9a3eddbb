package journal

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// An every-node PV does not say which nodes hold a copy, so the record of a
// copy stays open for as long as the copy exists. Its caller decides its fate.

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
	defer j.locks.Lock(want.Name())()

	e, open, err := j.resume(ctx, want)
	if err != nil {
		return Entry{}, err
	}
	if !open {
		if len(j.Copies()) >= maxCopies {
			return Entry{}, fmt.Errorf("%w: it has %d every-node volumes, which is the limit", ErrNoRoom, maxCopies)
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

// SetPolicy records the reclaim policy that applies to a copy if its PV goes
// while this node is away.
func (j *Journal) SetPolicy(name string, policy corev1.PersistentVolumeReclaimPolicy) error {
	return j.withCopy(name, func(e Entry) error {
		if e.PV.Spec.PersistentVolumeReclaimPolicy == policy {
			return nil
		}
		e.PV = e.PV.DeepCopy()
		e.PV.Spec.PersistentVolumeReclaimPolicy = policy
		return j.put(e)
	})
}

// DeleteCopy deletes a copy and closes its record.
func (j *Journal) DeleteCopy(ctx context.Context, name string) error {
	return j.withCopy(name, func(e Entry) error {
		_, err := j.discard(ctx, e, nil)
		return err
	})
}

// KeepCopy closes the record of a copy and leaves its data.
func (j *Journal) KeepCopy(name string) error { return j.withCopy(name, j.close) }

func (j *Journal) withCopy(name string, do func(Entry) error) error {
	defer j.locks.Lock(name)()
	if e, open := j.open.Get(name); open && e.State == Copy {
		return do(e)
	}
	return nil
}
