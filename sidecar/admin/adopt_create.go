package admin

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// wellFormed reports whether what a node remembers is a PV of the driver for the volume. A node's word is only input.
func wellFormed(f model.FoundVolume, driver string) bool {
	pv := f.Remembered.PV
	if pv == nil || pv.Spec.CSI == nil {
		return false
	}
	return pv.Spec.CSI.Driver == driver && pv.Spec.CSI.VolumeHandle == f.ID && len(validation.IsDNS1123Subdomain(pv.Name)) == 0
}

// planCreate decides about a volume whose PV is gone.
func (a *adopter) planCreate(step AdoptionStep, f model.FoundVolume) AdoptionStep {
	remembered := f.Remembered.PV
	next := a.recreated(remembered)
	step.Secrets = volume.SecretsOf(next)
	class := a.Class(model.VolumeOf(next).Class)
	switch unexpected := volume.UnexpectedSecret(next, class); {
	case a.Volumes.Get(step.PV) != nil:
		return step.to(RefuseVolume, "a PV of that name exists, for another volume")
	case next.Spec.ClaimRef == nil:
		return step.to(SkipVolume, "its PV had no claim, and a new one could be bound by any")
	case unexpected != "" && !a.chosen.Has(step.PV):
		return step.to(RefuseVolume, "it refers to Secret %s, which its class does not name; "+
			"create the class first or, if the Secret is right, add --choose %s", unexpected, step.PV)
	case f.Superseded:
		return a.createReleased(step, next, "it is an older copy of PV "+model.VolumeOf(remembered).Lineage()+", left by a move")
	}
	return a.planForClaim(step, next, f.Remembered)
}

// recreated returns a remembered PV as the node could have created it, but under Retain.
func (a *adopter) recreated(remembered *corev1.PersistentVolume) *corev1.PersistentVolume {
	next := a.rehomed(remembered)
	next.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{CSI: next.Spec.CSI}
	next.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	standsIn := model.VolumeOf(remembered).StandsIn()
	maps.DeleteFunc(next.Annotations, func(key, _ string) bool {
		if key == names.StandsFor || key == names.CopiedAt {
			return !standsIn
		}
		return strings.Contains(key, names.Domain+"/")
	})
	metav1.SetMetaDataAnnotation(&next.ObjectMeta, names.Replaces, string(remembered.UID))
	return next
}

// planForClaim decides whether a volume is the one that its claim's name is to have.
func (a *adopter) planForClaim(step AdoptionStep, next *corev1.PersistentVolume, r *model.Remembered) AdoptionStep {
	claim := a.Claims.Get(step.Claim)
	reserved := a.reserved[step.Claim]
	rival := a.rivalOf(step.Claim, r)
	chosen := a.chosen.Has(step.PV)

	bound := claim != nil && claim.Volume != ""
	boundToIt := bound && claim.Volume == step.PV
	abandoned := r.ReleasedOn != "" && !chosen
	nameReused := bound || reserved != nil || rival != ""
	switch {
	case boundToIt && (chosen || rival == ""):
		return a.createFor(step, next, claim.UID, nil) // Only the UID brings a Lost claim back.
	case a.otherChosen(step):
		return a.createReleased(step, next, "another volume was chosen for its claim")
	case abandoned && nameReused:
		return a.createReleased(step, next, "its claim was deleted, and the name has had another volume since")
	case abandoned:
		return step.to(SkipVolume, "its claim was deleted, so a later one may have had another volume; "+
			"to give it to that name all the same, add --choose %s", step.PV)
	case bound && !boundToIt:
		return step.to(SkipVolume, "its claim's name now has volume %s; "+
			"to get this one, delete that claim under the Retain policy, and run this again", claim.Volume)
	case chosen:
		return a.createFor(step, next, "", reserved)
	case reserved != nil:
		return step.to(RefuseVolume, "PV %s is reserved for its claim's name; "+
			"to give the claim this volume, which is from %s, add --choose %s", reserved.Name, dayOf(r), step.PV)
	case rival != "":
		return step.to(RefuseVolume, "%s was also in use by a claim of that name, and this one is from %s; "+
			"name the current one with --choose PV", rival, dayOf(r))
	case len(a.starting) > 0:
		return step.to(RefuseVolume, "node %s has not said yet which volumes it has, and may have a later one for the claim; "+
			"run this again once its sidecar is up", a.starting[0])
	}
	return a.createFor(step, next, "", nil)
}

func dayOf(r *model.Remembered) string { return r.PV.CreationTimestamp.UTC().Format(time.DateTime) }

// rivalOf names another volume that a claim of the same name had in use when its PV was last seen, or returns "".
func (a *adopter) rivalOf(claim string, r *model.Remembered) string {
	for _, other := range a.candidates[claim] {
		if other != r && other.ReleasedOn == "" {
			return "the volume of PV " + other.PV.Name
		}
	}
	node := a.NodeHinting(claim, func(h *model.Heartbeat, hint model.Hint) bool { return h.Node != a.Node && !hint.Released() })
	return state.When(node != "", "a volume on node "+node)
}

// otherChosen reports whether the admin has settled on another volume for the step's claim.
func (a *adopter) otherChosen(step AdoptionStep) bool {
	if a.chosen.Has(step.PV) {
		return false
	}
	if reserved := a.reserved[step.Claim]; reserved != nil && a.chosen.Has(reserved.Name) {
		return true
	}
	return slices.ContainsFunc(a.candidates[step.Claim], func(other *model.Remembered) bool { return a.chosen.Has(other.PV.Name) })
}

// createFor writes a PV for a claim, or for its name if uid is empty. It takes the place of reserved, which may be nil.
func (a *adopter) createFor(step AdoptionStep, next *corev1.PersistentVolume, uid types.UID, reserved *model.Volume) AdoptionStep {
	next.Spec.ClaimRef.UID = uid
	step.do = func(ctx context.Context) error {
		if reserved != nil {
			if err := a.unreserve(ctx, reserved); err != nil {
				return err
			}
		}
		return a.Create(ctx, next)
	}
	return step.to(CreatePV, "its PV is gone; the new one is Retain%s", usesSecrets(step))
}

// createReleased writes a PV that waits for no claim, so that the volume shows and can be deleted.
func (a *adopter) createReleased(step AdoptionStep, next *corev1.PersistentVolume, why string) AdoptionStep {
	next.Spec.ClaimRef.UID = uuid.NewUUID()
	step.do = func(ctx context.Context) error { return a.Create(ctx, next) }
	return step.to(CreatePV, "%s; its new PV is Released, under Retain%s", why, usesSecrets(step))
}

// unreserve has Kubernetes mark a PV as Released, unless it has been bound since the plan was made.
func (a *adopter) unreserve(ctx context.Context, pv *model.Volume) error {
	patch := client.Fields{
		"metadata": client.Fields{"resourceVersion": pv.ResourceVersion},
		"spec":     client.Fields{"persistentVolumeReclaimPolicy": corev1.PersistentVolumeReclaimRetain, "claimRef": client.Fields{"uid": uuid.NewUUID()}},
	}
	if err := client.Merge(ctx, a.API.PersistentVolumes(), pv.Name, patch); err != nil {
		return fmt.Errorf("release PV %s, which was reserved for the same claim: %w", pv.Name, err)
	}
	return nil
}

func usesSecrets(step AdoptionStep) string {
	return state.When(len(step.Secrets) > 0, ", and refers to Secret "+strings.Join(step.Secrets, ", "))
}
