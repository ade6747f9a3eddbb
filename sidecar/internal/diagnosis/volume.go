package diagnosis

import (
	"strings"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// A VolumeCase is a PV. One that is bound is explained by its claim, unless it is part of a move or is being deleted.
type VolumeCase struct {
	// Cluster is nil unless the PV is Released under Delete, and is of a CSI driver.
	*Cluster
	Now time.Time
	PV  *model.Volume
	// LastCopy is names.LastCopy.
	LastCopy string
	// Holders are the finalizers of other controllers.
	Holders []string
	// Released is when it became so, or zero if that is not known.
	Released time.Time
	Warnings Warnings
}

// Finding returns false for a PV that its claim explains.
func (q VolumeCase) Finding() (f Finding, found bool) {
	switch pv := q.PV; {
	case pv.MovedBy() != "" && (pv.BeingReplaced() || pv.StandsFor() != ""):
		f = fineAs(Moving, "PV %s is part of %s, which is moving the volume of PV %s. Leave it alone.", pv.Name, pv.MovedBy(), pv.Lineage())
	case pv.Bound && pv.Terminating:
		f = stuck(Terminating, "Delete claim "+pv.Claim+".", "PV %s is being deleted, and goes once its claim has.", pv.Name)
	case pv.Bound:
	case pv.Terminating && !pv.Finalized && len(q.Holders) > 0:
		f = stuck(Terminating, "Check the controllers behind them.", "PV %s is being deleted, and is held only by these finalizers: %s.", pv.Name, strings.Join(q.Holders, ", "))
	case pv.RetiredFrom() != "":
		f = fineAs(Retained, "Claim %s has moved away from PV %s, which is deleted once it has no snapshots.", pv.RetiredFrom(), pv.Name)
	case q.LastCopy != "" && !pv.Deletable:
		f = fineAs(Retained, "PV %s is a copy of PV %s. %s", pv.Name, pv.StandsFor(), q.LastCopy)
		f.Advice = "To use the data, point its claimRef at a new claim."
	case pv.Released && !pv.Deletable:
		f = fineAs(Retained, "PV %s is kept under the Retain policy, although claim %s no longer has it.", pv.Name, pv.Claim)
		f.Advice = "To delete its data, set its reclaim policy to Delete. To use the data, point its claimRef at a new claim."
	case !pv.Released:
		f = fineAs(Available, "PV %s waits for a claim.", pv.Name)
	case q.Cluster == nil:
		f = fineAs(OtherProvisioner, "PV %s is Released, and is not a CSI volume.", pv.Name)
	default:
		f = q.deletion()
	}
	return f, f.Reason != ""
}

func (q VolumeCase) deletion() Finding {
	pv, held := q.PV, q.Owner(q.PV)
	failure := q.Warnings.last(names.VolumeFailedDelete)
	switch state := q.NodeState(held.Node); {
	case q.Heartbeats.Len() == 0 || state == placement.Foreign:
		return fineAs(OtherProvisioner, "PV %s is Released, and another provisioner is to delete it.", pv.Name)
	case held.Doubt(pv) != "":
		return stuck(DeleteFailed, held.Doubt(pv), "No node will delete the volume of PV %s.", pv.Name)
	case held.Node != "" && state != placement.Serving && state != placement.Failing:
		return stuck(VolumeNodeUnserved, "Start the driver and its sidecar on that node.", "PV %s waits to be deleted on node %s: %s.", pv.Name, held.Node, state)
	case failure != nil:
		return stuck(DeleteFailed, "Mend what the message names, and it is tried again.", "The last attempt to delete PV %s failed: %s", pv.Name, failure.Message)
	case !q.Released.IsZero() && q.Now.Sub(q.Released) > q.patience(slowGraces):
		return stuck(Unknown, "See the logs of the driver and its sidecar on node "+held.Node+".",
			"PV %s has been Released for %s, and is not deleted.", pv.Name, since(q.Now, q.Released.Unix()))
	}
	return fineAs(Deleting, "The volume of PV %s is being deleted.", pv.Name)
}
