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
		return fmt.Errorf("%w, as on this node its ID %s also belongs to %s. If this PV's own volume is gone or elsewhere, remove the PV's finalizer", ErrKept, id, users[i])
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
	remembered, known := j.Inventory.Get(pv.Name)
	switch _, open := j.open.Get(pv.Name); {
	case !pv.NeedsDelete() || !pv.Provisioned:
		return fmt.Errorf("%w, as its PV is not due for deletion", ErrKept)
	case held.Node != j.Node:
		return fmt.Errorf("%w, as it is not known to be on this node", ErrKept)
	case open:
		return fmt.Errorf("%w until its record is settled", ErrKept)
	case known && !remembered.Continues(live):
		// A restored PV names a claim that the cluster never had, and so Kubernetes releases it at once.
		return fmt.Errorf("%w, as this PV is a copy that was never bound, such as one restored from a backup. To use the data, set its reclaim policy to Retain "+
			"and remove the UID from its claimRef. To delete the data, annotate it with %s=%s", ErrKept, names.Replaces, remembered.PV)
	}
	if err := j.leaveLineage(ctx, pv); err != nil {
		return err
	}
	return j.deleteVolume(ctx, pv.Name, pv.Handle, reclaimed, secrets)
}

// leaveLineage forgets the other names that a volume has had in a move, once the claim's own PV is known not to need it.
func (j *Journal) leaveLineage(ctx context.Context, pv *model.Volume) error {
	if pv.StandsFor() != "" {
		live, err := j.Cluster.PV(ctx, pv.StandsFor())
		if err != nil {
			return err
		}
		if live != nil {
			own := model.VolumeOf(live)
			if own.Handle == pv.Handle && !own.NeedsDelete() && owner.MayHold(own, owner.Node{Name: j.Node, Labels: j.Labels()}) {
				return fmt.Errorf("%w, as it is also the volume of PV %s", ErrKept, own.Name)
			}
		}
	}
	for _, name := range j.Inventory.Kin(pv.Handle, pv.Lineage()) {
		if name != pv.Name && !slices.ContainsFunc(j.PVsOf(pv.Handle), func(other *model.Volume) bool { return other.Name == name }) {
			_ = j.Inventory.Forget(name) // It is forgotten in memory, whatever the disk does.
		}
	}
	return nil
}

// Continues reports whether pv is the one that is remembered, or was made to replace it.
func (s Summary) Continues(pv *corev1.PersistentVolume) bool {
	return pv.UID == s.PV || strings.TrimSpace(pv.Annotations[names.Replaces]) == string(s.PV)
}
