package move

import (
	"cmp"
	"context"
	"encoding/json"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A shape is what a claim's PV is at some moment. A move makes the PV again to change that.
type shape int

const (
	// absent PVs do not exist, and foreign ones are for a volume that the move does not know.
	absent shape = iota
	foreign
	// original PVs give the claim its old volume, and switched ones its new.
	original
	switched
	// fenced PVs are for the old volume, and admit no node.
	fenced
	// leaving PVs are about to be deleted, to be made again.
	leaving
)

// shapeOf goes by what cannot be edited, as far as it can.
func (r *run) shapeOf(p part) shape {
	if p.pv == nil {
		return absent
	}
	pv := model.VolumeOf(p.pv)
	switch {
	case pv.MovedBy() != "" && !r.holds(p.pv):
		return foreign
	case sameVolume(p.pv, p.Next):
		return switched
	case !sameVolume(p.pv, p.Original):
		return foreign
	case pv.Detached || noteOf(p.pv).Policy != "":
		return leaving
	case pv.ClaimUID != p.Claim.UID:
		return foreign // Someone has given it to another claim.
	case pv.Fenced:
		return fenced
	}
	return original
}

// sameVolume reports whether a PV is for the volume of another, which may be nil. Two nodes may use one ID.
func sameVolume(pv, other *corev1.PersistentVolume) bool {
	if other == nil || pv.Spec.CSI == nil {
		return false
	}
	return pv.Spec.CSI.VolumeHandle == other.Spec.CSI.VolumeHandle && model.VolumeOf(pv).Creator == model.VolumeOf(other).Creator
}

// holds reports whether a PV, which may be nil, is marked as this try's.
func (r *run) holds(pv *corev1.PersistentVolume) bool {
	return pv != nil && pv.Annotations[names.MovedBy] == r.try().Name
}

// A note is what a fenced or detached PV needs to be given back, should its move be removed by force.
type note struct {
	Claim    *corev1.ObjectReference    `json:"claim"`
	Affinity *corev1.VolumeNodeAffinity `json:"affinity,omitempty"`
	// Policy is the owner's, on a PV that shows Retain in its place. Only moves with a record of version 1 left such a PV.
	Policy corev1.PersistentVolumeReclaimPolicy `json:"policy,omitempty"`
}

func noteOf(pv *corev1.PersistentVolume) (n note) {
	_ = json.Unmarshal([]byte(pv.Annotations[names.Fenced]), &n) // One that cannot be read changes nothing.
	return n
}

func (p part) note() string {
	return string(client.Patch(note{Claim: p.Claim, Affinity: p.Original.Spec.NodeAffinity}))
}

// followOwners copies what has been written to the claims' PVs into those that may replace them.
// It returns a setback if a volume's size or attributes have changed.
func (r *run) followOwners() (changed error) {
	for _, p := range r.parts {
		shape := r.shapeOf(p)
		if p.Original == nil || shape == absent || shape == foreign {
			continue
		}
		if p.Next != nil {
			copyEdits(p.Next, p.pv)
		}
		if shape == switched {
			continue
		}
		copyEdits(p.Original, p.pv)
		was, is := &p.Original.Spec, p.pv.Spec
		if !was.Capacity.Storage().Equal(*is.Capacity.Storage()) || !ptr.Equal(was.VolumeAttributesClassName, is.VolumeAttributesClassName) {
			was.Capacity, was.VolumeAttributesClassName = is.Capacity, is.VolumeAttributesClassName
			changed = r.retry("the size or the attributes of claim %s changed", p.Claim.Name)
		}
	}
	return changed
}

// volumeAnnotations belong to a PV's volume, or to a move. All others are its owner's.
var volumeAnnotations = []string{
	names.ProvisionedBy, names.DeletionSecretName, names.DeletionSecretNamespace, names.ModifySecretName, names.ModifySecretNamespace,
	names.MovedBy, names.Fenced, names.Replaces, names.StandsFor, names.CopiedAt, names.VouchFor,
}

// copyEdits gives a recorded PV all that the owner of the live one can change.
func copyEdits(recorded, live *corev1.PersistentVolume) {
	recorded.Labels = withOwn(live.Labels, recorded.Labels, names.RouteLabel)
	recorded.Annotations = withOwn(live.Annotations, recorded.Annotations, volumeAnnotations...)
	recorded.OwnerReferences = live.OwnerReferences
	recorded.Spec.AccessModes = live.Spec.AccessModes
	recorded.Spec.MountOptions = live.Spec.MountOptions
	recorded.Spec.PersistentVolumeReclaimPolicy = cmp.Or(noteOf(live).Policy, live.Spec.PersistentVolumeReclaimPolicy)
}

// withOwn returns theirs, but with some keys as they are in own.
func withOwn(theirs, own map[string]string, keys ...string) map[string]string {
	merged := labels.Merge(theirs, nil)
	for _, key := range keys {
		delete(merged, key)
		if value, set := own[key]; set {
			merged[key] = value
		}
	}
	return merged
}

// reshape takes the claim's PV a step towards a shape, and returns nil once it has that. It leaves a foreign one alone.
func (r *run) reshape(ctx context.Context, p part, want shape) error {
	switch shape := r.shapeOf(p); {
	case shape == absent:
		if err := r.replacer().Create(ctx, r.pvIn(p, want)); err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
		return errAgain
	case shape == want:
		return nil
	case shape == foreign:
		return blockedOn(admin, "you to decide about PV %s, which someone else has bound or made again. "+
			"To go on with the copy on node %s, delete that PV under the Retain policy", p.pv.Name, r.status.To)
	case shape != leaving:
		p.pv.Annotations = labels.Merge(p.pv.Annotations, labels.Set{names.MovedBy: r.try().Name, names.Fenced: p.note()})
	}
	wrote, err := r.replacer().Remove(ctx, p.pv, p.claim)
	if err != nil {
		return err
	}
	if wrote {
		return errAgain
	}
	return waitFor("the old PV %s to go, which is held by %s", p.pv.Name, strings.Join(p.pv.Finalizers, ", "))
}

// pvIn returns the claim's PV in a shape.
func (r *run) pvIn(p part, want shape) *corev1.PersistentVolume {
	if want == switched {
		return p.Next
	}
	pv := p.Original.DeepCopy()
	pv.Annotations = labels.Merge(pv.Annotations, labels.Set{names.MovedBy: r.try().Name, names.Replaces: string(pv.UID)})
	delete(pv.Annotations, names.Fenced)
	if want == fenced {
		pv.Spec.NodeAffinity = model.Fence()
		pv.Annotations[names.Fenced] = p.note()
	}
	return pv
}

// settleClaim returns nil once the claim, if it still exists, has taken to its PV on a node.
func (r *run) settleClaim(ctx context.Context, p part, node string) error {
	if p.claim == nil {
		return nil
	}
	settled, err := r.replacer().Settle(ctx, p.claim, p.pv, node)
	if err != nil {
		return err
	}
	if !settled {
		return waitFor("claim %s to be bound", p.Claim.Name)
	}
	return nil
}

// unlock takes a move's mark from a PV.
func (m *machine) unlock(ctx context.Context, pv *corev1.PersistentVolume) error {
	delete(pv.Annotations, names.MovedBy)
	delete(pv.Annotations, names.Fenced)
	return client.UpdatePV(ctx, m.pvs, pv)
}
