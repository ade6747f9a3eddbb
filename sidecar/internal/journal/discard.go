package journal

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// discard deletes e's volume, unless rival, a PV of the same name, may point to it.
func (j *Journal) discard(ctx context.Context, e Entry, rival *corev1.PersistentVolume) (Fate, error) {
	// As for any deletion, the driver decides whether it can do without the secret.
	secrets, noSecret := j.Cluster.Secret(ctx, e.Secret)
	if e.doubt {
		id, err := j.replay(ctx, e, secrets, noSecret == nil)
		if err != nil {
			return Unsettled, fmt.Errorf("%w: repeat the create of %s to learn its ID: %w", ErrCleanup, e.Name(), errors.Join(err, noSecret))
		}
		e.VolumeID, e.doubt = cmp.Or(id, e.VolumeID), false
	}
	if e.VolumeID == "" {
		return Discarded, j.close(e)
	}
	if rival != nil && j.mayPointHere(rival, e) {
		return Kept, j.close(e)
	}

	// A restart would take such a record's PV to have been sent, and send it again.
	mustRecord := e.promised && !e.Sent && rival == nil
	e = e.condemned()
	if err := j.put(e); err != nil {
		if mustRecord {
			return Unsettled, fmt.Errorf("%w: %w", ErrCleanup, err)
		}
		j.open.Set(e.Name(), e) // A full disk must not stop what frees space.
	}
	if err := j.Driver.Delete(ctx, e.VolumeID, secrets); err != nil {
		return Unsettled, fmt.Errorf("%w: delete volume %s: %w", ErrCleanup, e.VolumeID, errors.Join(err, noSecret))
	}
	return Discarded, j.close(e)
}

// condemned returns e as it is once its volume must never get a PV.
func (e Entry) condemned() Entry {
	if e.State != Copy {
		e.State = Discarding
	}
	e.Made, e.Sent, e.promised = false, false, false
	return e
}

// replay returns the ID of e's volume, or "" if the driver shows that there is
// none. CSI has no other way to get from a name to an ID.
func (j *Journal) replay(ctx context.Context, e Entry, secrets map[string]string, faithful bool) (string, error) {
	id, err := j.repeat(ctx, e, e.Request, secrets, faithful)
	if e.Earlier != nil && csiclient.OutcomeOf(err) == csiclient.Failed {
		return j.repeat(ctx, e, e.Earlier, secrets, faithful)
	}
	return id, err
}

func (j *Journal) repeat(ctx context.Context, e Entry, recorded *csi.CreateVolumeRequest, secrets map[string]string, faithful bool) (string, error) {
	request := withSecrets(recorded, secrets)
	made, err := j.Driver.Create(ctx, request)
	// The source is gone, or the name belongs to an empty volume that an earlier replay made.
	if outcome := csiclient.OutcomeOf(err); request.GetVolumeContentSource() != nil && (outcome == csiclient.Missing || outcome == csiclient.Failed) {
		// What this makes must not pass for the clone, even after a crash.
		if err := j.put(e.condemned()); err != nil {
			return "", err
		}
		request = withSecrets(recorded, secrets)
		request.VolumeContentSource = nil
		made, err = j.Driver.Create(ctx, request)
	}
	if err != nil && (!faithful || !provesAbsence(csiclient.OutcomeOf(err), request)) {
		return "", CreateError{error: err}
	}
	return made.GetVolumeId(), nil
}

// mayPointHere reports whether pv could be about this node's volume. Drivers
// that derive IDs from names give another node's volume the same handle.
func (j *Journal) mayPointHere(pv *corev1.PersistentVolume, e Entry) bool {
	if pv.Spec.CSI == nil || pv.Spec.CSI.VolumeHandle != e.VolumeID {
		return false
	}
	if creator := model.Creator(pv); creator == "" || creator == e.Node {
		return true
	}
	// Two nodes in one segment may share their storage.
	return pv.Spec.NodeAffinity != nil && topology.Admits(pv.Spec.NodeAffinity, j.Node, j.Segment)
}
