package journal

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// discard deletes e's volume, unless existing, a PV of the same name, may point to it.
func (j *Journal) discard(ctx context.Context, e Entry, existing *corev1.PersistentVolume, ground proof) (Result, error) {
	// As for any deletion, the driver decides whether it can do without the secret.
	secrets, noSecret := j.Cluster.Secret(ctx, e.Secret)
	if e.doubt {
		id, err := j.findID(ctx, e, secrets, noSecret == nil)
		if err != nil {
			return StillOpen, fmt.Errorf("%w: repeat the create of %s to learn its ID: %w", ErrCleanup, e.Name(), errors.Join(err, noSecret))
		}
		e.VolumeID = cmp.Or(id, e.VolumeID)
		e.doubt = false
	}
	if e.VolumeID == "" {
		return Discarded, j.close(e)
	}
	if j.mayPointHere(existing, e) || j.veto(e.Name(), e.VolumeID, ground) != nil {
		return Kept, j.close(e)
	}

	// A restart would take such a record's PV to have been sent, and send it again.
	mustRecord := e.promised && !e.Sent && existing == nil
	e = e.markedForDeletion()
	if err := j.put(e); err != nil {
		if mustRecord {
			return StillOpen, fmt.Errorf("%w: %w", ErrCleanup, err)
		}
		j.open.Set(e.Name(), e) // A full disk must not stop what frees space.
	}
	if err := j.deleteVolume(ctx, e.Name(), e.VolumeID, ground, secrets); err != nil {
		return StillOpen, fmt.Errorf("%w: delete volume %s: %w", ErrCleanup, e.VolumeID, errors.Join(err, noSecret))
	}
	return Discarded, j.close(e)
}

// mayLeaveUnfilled reports whether a create that failed for good may have left a volume all the same.
// A driver makes a clone or restore in two steps, and some do not undo the first when the second fails.
func (e Entry) mayLeaveUnfilled(err error) bool {
	unexplained := csiclient.OutcomeOf(err) == csiclient.Failed && csiclient.SymptomOf(err) == csiclient.Unexplained
	unanswered := e.State == Creating && e.VolumeID == ""
	return unexplained && unanswered && e.Request.GetVolumeContentSource() != nil
}

// refusesRepeat reports whether the driver has a clone or restore that an unanswered call made, and will not return it.
// Nothing then shows that it was filled to its end.
func (e Entry) refusesRepeat(err error) bool {
	unanswered := e.doubt && e.State == Creating && e.VolumeID == "" && !e.Stale
	return csiclient.AlreadyExists(err) && unanswered && e.Request.GetVolumeContentSource() != nil
}

// startCopyOver deletes such a volume, so that the next call makes it anew.
func (j *Journal) startCopyOver(ctx context.Context, e Entry, err error) error {
	e.unfilled = true
	return j.reject(ctx, e, fmt.Errorf("%w; raise --timeout if copies take longer. An unanswered call made volume %s", err, e.Name()))
}

// notFilled deletes what a failed clone or restore may have left.
func (j *Journal) notFilled(ctx context.Context, e Entry, err error) error {
	e.unfilled = true
	if e.doubt {
		// An earlier call may still be copying. The record stays open, so the volume goes with its claim.
		j.open.Set(e.Name(), e)
		return j.notMade(e, err)
	}
	e.doubt = true
	return j.reject(ctx, e, fmt.Errorf("%w; part of volume %s may have been made", err, e.Name()))
}

// markedForDeletion returns e as it is once its volume must never get a PV.
func (e Entry) markedForDeletion() Entry {
	if e.State != Copy {
		e.State = Discarding
	}
	e.Made = false
	e.Sent = false
	e.promised = false
	return e
}

// findID returns the ID of e's volume, or "" if the driver shows that there is none.
// CSI has no way from a name to an ID but to ask for the volume again. Unless faithful,
// the secret is missing, and a refusal proves nothing.
func (j *Journal) findID(ctx context.Context, e Entry, secrets map[string]string, faithful bool) (string, error) {
	var last error
	marked := false
	for _, request := range repeats(e) {
		if request != e.Request && !marked {
			// What the others make must not pass for the volume that was asked for, even after a crash.
			if err := j.put(e.markedForDeletion()); err != nil {
				return "", err
			}
			marked = true
		}
		made, err := j.Driver.Create(ctx, withSecrets(request, secrets))
		switch {
		case err == nil && j.isOriginal(e, made):
			return "", nil
		case err == nil:
			return made.GetVolumeId(), nil
		case csiclient.OutcomeOf(err) == csiclient.InDoubt:
			return "", CreateError{error: err}
		case e.VolumeID != "":
			return "", nil // It was only asked in case the volume had been made again.
		case request == e.Request && faithful && provesAbsence(err, request):
			return "", nil
		}
		last = cmp.Or(last, err)
	}
	return "", CreateError{error: last}
}

// standInBytes is a size that nearly every driver takes, and nearly every pool has capacity for.
const standInBytes = 1 << 20

// repeats returns the requests that may find e's volume. After the recorded ones come
// stand-ins, for a driver that no longer has the source or the capacity. Each returns the volume
// if there is one, and otherwise makes an empty one, which is deleted just the same.
func repeats(e Entry) []*csi.CreateVolumeRequest {
	recorded := []*csi.CreateVolumeRequest{e.Request}
	if e.Earlier != nil {
		recorded = append(recorded, e.Earlier)
	}
	if e.unfilled {
		// The recorded request would copy all the data again, only to fail or have it deleted.
		return append(standIns(e.Request), recorded...)
	}
	return append(recorded, standIns(e.Request)...)
}

func standIns(request *csi.CreateVolumeRequest) (requests []*csi.CreateVolumeRequest) {
	standIn := request
	if standIn.GetVolumeContentSource() != nil {
		standIn = proto.CloneOf(standIn)
		standIn.VolumeContentSource = nil
		requests = append(requests, standIn)
	}
	small := proto.CloneOf(standIn)
	small.CapacityRange = &csi.CapacityRange{RequiredBytes: standInBytes}
	if standIn.GetCapacityRange().GetRequiredBytes() <= standInBytes {
		small.CapacityRange.RequiredBytes = 1
	}
	return append(requests, small)
}

// mayPointHere reports whether pv, which may be nil, could be about this node's volume.
// Drivers that derive IDs from names give another node's volume the same handle.
func (j *Journal) mayPointHere(pv *corev1.PersistentVolume, e Entry) bool {
	if pv == nil {
		return false
	}
	v := model.VolumeOf(pv)
	if v.Handle != e.VolumeID {
		return false
	}
	labels := j.Labels()
	now, then := owner.Node{Name: j.Node, Labels: labels}, owner.Node{Name: e.Node, Labels: labels}
	return v.EveryNode || owner.MayHold(v, now) || owner.MayHold(v, then)
}
