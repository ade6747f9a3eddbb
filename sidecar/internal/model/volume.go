package model

import (
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Volume is a PersistentVolume.
type Volume struct {
	Name            string
	UID             types.UID
	ResourceVersion string

	// Driver and Handle are empty unless it is a CSI volume.
	Driver, Handle string
	Class          string
	Bytes          int64
	// Claim is the key of the claim that the volume is or was bound to.
	Claim string
	// ClaimUID is empty while the volume is only reserved for the claim's name.
	ClaimUID types.UID
	// Creator is the node whose sidecar made the volume, if one did.
	Creator  string
	Route    string
	Affinity Affinity

	// Provisioned is false for a PV that an admin wrote.
	Provisioned bool
	EveryNode   bool
	// Deletable is the Delete reclaim policy.
	Deletable bool
	Bound     bool
	Released  bool
	// Finalized volumes carry the finalizer that protects the data's deletion.
	Finalized   bool
	Terminating bool
	// Detached volumes have been taken from their claim for a moment, to be replaced.
	Detached bool
	// Fenced PVs admit no node, so that no pod can mount them during a move's last pass.
	Fenced bool
	// Original is true of a PV that is known not to have come from a backup.
	Original bool
	// Restored PVs seem to have come from a backup without their claim. It is a guess, so it only makes claims wait.
	Restored bool

	marks *moveMarks
}

// VolumeOf reads a PV.
func VolumeOf(pv *corev1.PersistentVolume) *Volume {
	v := &Volume{
		Name:            pv.Name,
		UID:             pv.UID,
		ResourceVersion: pv.ResourceVersion,
		Class:           intern(storagehelpers.GetPersistentVolumeClass(pv)),
		Bytes:           Bytes(pv.Spec.Capacity.Storage()),
		Creator:         intern(creatorOf(pv)),
		Route:           intern(pv.Labels[names.RouteLabel]),
		Affinity:        AffinityOf(pv.Spec.NodeAffinity),
		EveryNode:       IsEveryNode(pv),
		Deletable:       pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete,
		Bound:           pv.Status.Phase == corev1.VolumeBound,
		Released:        pv.Status.Phase == corev1.VolumeReleased,
		Finalized:       slices.Contains(pv.Finalizers, names.VolumeFinalizer),
		Terminating:     pv.DeletionTimestamp != nil,
		Fenced:          isFenced(pv),
		Original:        isOriginal(pv),
		marks:           moveMarksOf(pv),
	}
	if csi := pv.Spec.CSI; csi != nil {
		v.Driver, v.Handle = intern(csi.Driver), csi.VolumeHandle
		v.Provisioned = pv.Annotations[names.ProvisionedBy] == v.Driver || pv.Annotations[names.MigratedTo] == v.Driver
	}
	if ref := pv.Spec.ClaimRef; ref != nil {
		v.Claim, v.ClaimUID = key(ref.Namespace, ref.Name), ref.UID
		v.Detached = ref.UID != "" && ref.UID == pv.UID
	}
	v.Restored = v.Provisioned && !v.Original && releasedAtOnce(pv)
	return v
}

// Subject returns the volume as the subject of an event.
func (v *Volume) Subject() *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolume", Name: v.Name, UID: v.UID}
}

// BeingReplaced reports whether the PV is about to give way to another of its name, and so says nothing of its volume.
func (v *Volume) BeingReplaced() bool { return v.Detached || v.Fenced }

// NeedsDelete reports whether the reclaim policy calls for deleting the data now.
// Without the finalizer, a terminating PV's data is already dealt with.
func (v *Volume) NeedsDelete() bool {
	unclaimed := v.Released && !v.BeingReplaced()
	dealtWith := v.Terminating && !v.Finalized
	return unclaimed && v.Deletable && !dealtWith
}

// NeedsFinalizerRemoved reports whether the volume carries a finalizer that its reclaim
// policy no longer calls for.
func (v *Volume) NeedsFinalizerRemoved() bool { return v.Finalized && !v.Deletable }

// NeedsFinalizer reports whether the volume lacks the finalizer that it should have.
func (v *Volume) NeedsFinalizer() bool {
	oursToDelete := v.Provisioned && v.Deletable
	inUse := v.Bound && !v.BeingReplaced() && !v.Terminating
	return oursToDelete && inUse && !v.Finalized
}

var inlineID = regexp.MustCompile(`^csi-[0-9a-f]{64}$`)

// Inline reports whether kubelet gave out a volume ID, for a pod's inline volume. That never has a PV.
func Inline(id string) bool { return inlineID.MatchString(id) }

// IsEveryNode reports whether pv stands for a volume on every node.
func IsEveryNode(pv *corev1.PersistentVolume) bool { return pv.Annotations[names.EveryNode] == "true" }

// creatorOf returns the node whose sidecar made pv, or "". We and
// external-provisioner both record it, as "<time>-<random>-<driver>-<node>", in
// an attribute that cannot be edited.
func creatorOf(pv *corev1.PersistentVolume) string {
	if pv.Spec.CSI == nil {
		return ""
	}
	parts := strings.SplitN(pv.Spec.CSI.VolumeAttributes[names.ProvisionerIdentity], "-", 3)
	if node, ok := strings.CutPrefix(parts[len(parts)-1], pv.Spec.CSI.Driver+"-"); ok && len(parts) == 3 {
		return node
	}
	return ""
}

// StandsIn reports whether the PV is a move's own, and has not been given to a claim of someone's since.
func (v *Volume) StandsIn() bool {
	_, claim, _ := strings.Cut(v.Claim, "/")
	return v.StandsFor() != "" && strings.HasPrefix(claim, names.MovePrefix)
}

// MoveSource reports whether the PV stands in for the volume that a move started from.
func (v *Volume) MoveSource() bool {
	return v.StandsIn() && strings.HasSuffix(v.Name, names.SourceSuffix)
}
