package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// ErrKept marks a deletion that is refused, because the volume may hold data that someone wants.
var ErrKept = errors.New("the volume is kept")

// A proof is the ground on which a volume may be deleted. There are only these.
type proof string

const (
	// neverPublished rests on an open record, and on live reads of the claim and then the PV.
	neverPublished proof = "no PV has ever pointed to it"
	// reclaimed rests on a live read of the PV, and on package owner.
	reclaimed proof = "its PV is Released under the Delete policy, and this node holds it"
	// copyReclaimed rests on a PV that was read, or seen to go, by this node or another.
	copyReclaimed proof = "its every-node PV was Released under the Delete policy"
)

// veto says why a proof is not enough after all, or returns nil. A driver
// can give an ID out again, and two PVs can name one volume.
func (j *Journal) veto(name, id string, ground proof) error {
	users := j.Inventory.NamesOf(id)
	if ground == neverPublished && slices.Contains(users, name) {
		return fmt.Errorf("%w, as it has had a PV", ErrKept)
	}
	for _, pv := range j.PVsOf(id) {
		if pv.NeedsDelete() {
			users = slices.DeleteFunc(users, func(user string) bool { return user == pv.Name })
		} else if pv.Creator == j.Node || pv.Creator == "" {
			users = append(users, pv.Name)
		}
	}
	for _, e := range j.Entries() {
		if e.VolumeID == id && e.State != Discarding {
			users = append(users, e.Name())
		}
	}
	if i := slices.IndexFunc(users, func(user string) bool { return user != name }); i >= 0 {
		return fmt.Errorf("%w, as on this node its ID %s also belongs to %s. "+
			"If this PV's own volume is gone or elsewhere, remove the PV's finalizer", ErrKept, id, users[i])
	}
	return nil
}

// deleteVolume is the only caller of DeleteVolume. The volume's lock must be held.
func (j *Journal) deleteVolume(ctx context.Context, name, id string, ground proof, secrets map[string]string) error {
	if err := j.veto(name, id, ground); err != nil {
		return err
	}
	klog.FromContext(ctx).Info("Deleting a volume", "volume", name, "id", id, "because", ground)
	if err := j.Driver.Delete(ctx, id, secrets); err != nil {
		return err
	}
	if s, _ := j.Inventory.Get(name); s.ID == id {
		_ = j.Inventory.Forget(name) // An entry that stays keeps nothing: adopt asks the driver too.
	}
	return nil
}

// Reclaim deletes the volume of an ordinary PV, which the caller has just read live under the volume's lock.
func (j *Journal) Reclaim(ctx context.Context, live *corev1.PersistentVolume, held owner.Owner, secrets map[string]string) error {
	pv := model.VolumeOf(live)
	switch _, open := j.open.Get(pv.Name); {
	case !pv.NeedsDelete() || !pv.Provisioned:
		return fmt.Errorf("%w, as its PV is not due for deletion", ErrKept)
	case held.Node != j.Node:
		return fmt.Errorf("%w, as it is not known to be on this node", ErrKept)
	case open:
		return fmt.Errorf("%w until its record is settled", ErrKept)
	}
	if err := j.checkUnused(ctx, live); err != nil {
		return err
	}
	if !model.DeletionConfirmed(live) {
		if err := j.checkDoubts(ctx, live, held); err != nil {
			return err
		}
	}
	j.forgetKin(pv)
	return j.deleteVolume(ctx, pv.Name, pv.Handle, reclaimed, secrets)
}

// checkUnused looks past the PV's phase, which lags behind a claimRef that has just been pointed at a live claim.
func (j *Journal) checkUnused(ctx context.Context, live *corev1.PersistentVolume) error {
	if live.Spec.ClaimRef == nil {
		return fmt.Errorf("%w, as its PV has been offered to new claims", ErrKept)
	}
	claim, err := j.Cluster.Claim(ctx, live.Spec.ClaimRef)
	if err != nil {
		return err
	}
	if claim != nil && (claim.Volume == "" || claim.Volume == live.Name) {
		return fmt.Errorf("%w, as claim %s is about to be bound to it", ErrKept, claim.Key())
	}
	pv := model.VolumeOf(live)
	own, err := j.pvStoodFor(ctx, pv)
	if err != nil {
		return err
	}
	if own == nil || own.NeedsDelete() {
		return nil
	}
	if own.Handle == pv.Handle && owner.MayHold(own, owner.Node{Name: j.Node, Labels: j.Labels()}) {
		return fmt.Errorf("%w, as it is also the volume of PV %s", ErrKept, own.Name)
	}
	return nil
}

// checkDoubts keeps a volume for any reason that an admin may overrule.
func (j *Journal) checkDoubts(ctx context.Context, live *corev1.PersistentVolume, held owner.Owner) (err error) {
	doubt := j.doubtOrigin(live, held)
	if doubt == "" && model.VolumeOf(live).StandsIn() {
		doubt, err = j.doubtOtherCopy(ctx, live)
	}
	if doubt == "" {
		return err
	}
	return fmt.Errorf("%w, as %s. To use the data, set the PV's reclaim policy to Retain and point its claimRef at a claim, with no UID. "+
		"To delete the data, run: kubectl annotate pv %s %s=%s", ErrKept, doubt, live.Name, names.ConfirmDelete, live.UID)
}

// doubtOrigin says why a PV may never have served a claim with this volume, or returns "".
func (j *Journal) doubtOrigin(live *corev1.PersistentVolume, held owner.Owner) string {
	pv := model.VolumeOf(live)
	remembered, known := j.Inventory.Get(pv.Name)
	switch {
	case known && remembered.Continues(live):
		return ""
	case held.Disputed:
		return fmt.Sprintf("node %s wrote this PV, and this node has never known it", pv.Creator)
	case known && !pv.Original:
		return fmt.Sprintf("this PV is a copy that was never bound, such as one restored from a backup: "+
			"the one that was had the UID %s", remembered.PV)
	case !pv.Original:
		return "nothing shows that this PV was ever bound: no provisioner wrote it, so it may have been restored from a backup"
	}
	return ""
}

// doubtOtherCopy says why the volume of a move's own PV may be the last copy of something, or returns "".
// It goes by what is alive now, and never by what a move has recorded.
func (j *Journal) doubtOtherCopy(ctx context.Context, live *corev1.PersistentVolume) (string, error) {
	pv := model.VolumeOf(live)
	if j.Inventory.InService(live) {
		return fmt.Sprintf("it has been the volume of PV %s since this PV was written, "+
			"so etcd may have been restored and this may be the only current data", pv.StandsFor()), nil
	}
	if pv.MoveSource() {
		snapshots, err := j.Peers.Snapshots(ctx, pv)
		if err != nil {
			return "", err
		}
		if snapshots > 0 {
			return model.Count(snapshots, "snapshot") + " may depend on it", nil
		}
	}
	own, err := j.pvStoodFor(ctx, pv)
	if own == nil || own.NeedsDelete() {
		return "", err // The data's owner has let it go.
	}
	trouble, err := j.Peers.Trouble(ctx, own, pv)
	if trouble == "" {
		return "", err
	}
	return fmt.Sprintf("it may be the last copy of PV %s, whose %s", own.Name, trouble), nil
}

// Peers are what the rest of the cluster has of a volume's data. Their answers are live.
type Peers interface {
	// Trouble says why a PV's volume cannot be counted on in place of standIn's now, as in "node is gone", or returns "".
	Trouble(ctx context.Context, pv, standIn *model.Volume) (string, error)
	// Snapshots counts those that may depend on a volume of this node.
	Snapshots(context.Context, *model.Volume) (int, error)
}

// pvStoodFor returns the PV whose data a move's own PV holds or held, or nil.
func (j *Journal) pvStoodFor(ctx context.Context, pv *model.Volume) (*model.Volume, error) {
	if pv.StandsFor() == "" {
		return nil, nil
	}
	live, err := j.Cluster.PV(ctx, pv.StandsFor())
	if live == nil {
		return nil, err
	}
	return model.VolumeOf(live), nil
}

// forgetKin forgets the other names that a volume has had in a move.
// Any node can write such a name into a PV, so only this node's count.
func (j *Journal) forgetKin(pv *model.Volume) {
	if _, known := j.Inventory.Get(pv.Name); !known && pv.Creator != j.Node {
		return
	}
	for _, name := range j.Inventory.Kin(pv.Handle, pv.Lineage()) {
		if name != pv.Name && !slices.ContainsFunc(j.PVsOf(pv.Handle), func(other *model.Volume) bool { return other.Name == name }) {
			_ = j.Inventory.Forget(name) // It is forgotten in memory, whatever the disk does.
		}
	}
}

// Continues reports whether pv is the one that is remembered, or was made to replace it.
func (s Summary) Continues(pv *corev1.PersistentVolume) bool {
	return pv.UID == s.PV || strings.TrimSpace(pv.Annotations[names.Replaces]) == string(s.PV)
}
