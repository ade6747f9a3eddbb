package inspect

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// ExplainVolume explains a PersistentVolume. A bound one is explained by its claim.
func (i *Inspector) ExplainVolume(ctx context.Context, name string) (Explanation, error) {
	object, err := i.cluster.API.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return Explanation{}, err
	}
	e, err := i.explainVolume(ctx, object)
	e.Object = "pv/" + name
	return e, err
}

func (i *Inspector) explainVolume(ctx context.Context, object *corev1.PersistentVolume) (Explanation, error) {
	pv := model.VolumeOf(object)
	switch {
	case pv.MovedBy() != "" && (pv.BeingReplaced() || pv.StandsFor() != ""):
		return fine("Moving", "PV %s is part of %s, which is moving the volume of PV %s. Leave it alone.", pv.Name, pv.MovedBy(), pv.Lineage()), nil
	case pv.Bound && pv.Terminating:
		return stuck("Terminating", "Delete claim "+pv.Claim+".", "PV %s is being deleted, and goes once its claim has.", pv.Name), nil
	case pv.Bound:
		return i.ExplainClaim(ctx, object.Spec.ClaimRef.Namespace, object.Spec.ClaimRef.Name)
	case pv.RetiredFrom() != "":
		return fine("Retained", "Claim %s has moved away from PV %s, which is deleted once it has no snapshots.", pv.RetiredFrom(), pv.Name), nil
	case object.Annotations[names.LastCopy] != "" && !pv.Deletable:
		e := fine("Retained", "PV %s is a copy of PV %s. %s", pv.Name, pv.StandsFor(), object.Annotations[names.LastCopy])
		e.Advice = "To use the data, point its claimRef at a new claim."
		return e, nil
	case pv.Released && !pv.Deletable:
		e := fine("Retained", "PV %s is kept under the Retain policy, although claim %s no longer has it.", pv.Name, pv.Claim)
		e.Advice = "To delete its data, set its reclaim policy to Delete. To use the data, point its claimRef at a new claim."
		return e, nil
	case !pv.Released:
		return fine("Available", "PV %s waits for a claim.", pv.Name), nil
	case pv.Driver == "":
		return fine("OtherProvisioner", "PV %s is Released, and is not a CSI volume.", pv.Name), nil
	}
	return i.explainDeletion(ctx, pv)
}

func (i *Inspector) explainDeletion(ctx context.Context, pv *model.Volume) (Explanation, error) {
	s, err := i.load(ctx, pv.Driver)
	if err != nil {
		return Explanation{}, err
	}
	failure, err := i.lastWarningOn(ctx, pv.Subject(), names.VolumeFailedDelete)
	held := s.Owner(pv)
	switch state := s.NodeState(held.Node); {
	case s.Heartbeats.Len() == 0 || state == placement.Foreign:
		return fine("OtherProvisioner", "PV %s is Released, and another provisioner is to delete it.", pv.Name), err
	case held.Doubt(pv) != "":
		return stuck("DeleteFailed", held.Doubt(pv), "No node will delete the volume of PV %s.", pv.Name), err
	case held.Node != "" && state != placement.Serving && state != placement.Failing:
		return stuck("VolumeNodeUnserved", "Start the driver and its sidecar on that node.", "PV %s waits to be deleted on node %s: %s.", pv.Name, held.Node, state), err
	case failure != nil:
		return stuck("DeleteFailed", "Mend what the message names, and it is tried again.", "The last attempt to delete PV %s failed: %s", pv.Name, failure.Message), err
	}
	return fine("Deleting", "The volume of PV %s is being deleted.", pv.Name), err
}
