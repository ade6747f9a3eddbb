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

	marks *moveMarks
}

// VolumeOf reads a PV.
func VolumeOf(pv *corev1.PersistentVolume) *Volume {
	v := &Volume{
		Name:            pv.Name,
		UID:             pv.UID,
		ResourceVersion: pv.ResourceVersion,
		Class:           intern(storagehelpers.GetPersistentVolumeClass(pv)),
		Creator:         intern(creatorOf(pv)),
		Route:           intern(pv.Labels[names.RouteLabel]),
		Affinity:        AffinityOf(pv.Spec.NodeAffinity),
		EveryNode:       IsEveryNode(pv),
		Deletable:       pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete,
		Bound:           pv.Status.Phase == corev1.VolumeBound,
		Released:        pv.Status.Phase == corev1.VolumeReleased,
		Finalized:       slices.Contains(pv.Finalizers, names.VolumeFinalizer),
		Terminating:     pv.DeletionTimestamp != nil,
		marks:           moveMarksOf(pv),
	}
	if source := pv.Spec.CSI; source != nil {
		v.Driver, v.Handle = intern(source.Driver), source.VolumeHandle
		v.Provisioned = pv.Annotations[names.ProvisionedBy] == v.Driver || pv.Annotations[names.MigratedTo] == v.Driver
	}
	if ref := pv.Spec.ClaimRef; ref != nil {
		v.Claim, v.ClaimUID = key(ref.Namespace, ref.Name), ref.UID
		v.Detached = ref.UID != "" && ref.UID == pv.UID
	}
	return v
}

// Subject returns the volume as the subject of an event.
func (v *Volume) Subject() *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolume", Name: v.Name, UID: v.UID}
}

// NeedsDelete reports whether the reclaim policy calls for deleting the data now.
// Without the finalizer, a terminating PV's data is already dealt with.
func (v *Volume) NeedsDelete() bool {
	return v.Released && v.Deletable && !v.Detached && (v.Finalized || !v.Terminating)
}

// NeedsFinalizerRemoved reports whether the volume carries a finalizer that its reclaim
// policy no longer calls for.
func (v *Volume) NeedsFinalizerRemoved() bool { return v.Finalized && !v.Deletable }

// NeedsFinalizer reports whether the volume lacks the finalizer that it should have.
func (v *Volume) NeedsFinalizer() bool {
	return v.Provisioned && v.Deletable && v.Bound && !v.Finalized && !v.Terminating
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
