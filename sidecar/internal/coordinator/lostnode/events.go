package lostnode

import (
	"fmt"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func (r *Recoverer) warnLost(pv *model.Volume) {
	r.warn(pv, names.NodeLost, "Its data is out of reach until that node returns, or its disk does under another name. To start afresh, delete the claim, its pod and the PV, "+
		"and remove the PV's finalizer %s. A class annotated %s=delete has that done for volumes with the Delete policy.",
		names.VolumeFinalizer, names.OnNodeLoss)
}

func (r *Recoverer) warnForbidden(pv *model.Volume) {
	r.warn(pv, names.NodeLost, "The class asks for the claim to be deleted, but the coordinator's RBAC does not allow deleting claims, PVs and pods.")
}

func (r *Recoverer) warnTooManyLost(pv *model.Volume) {
	r.warn(pv, names.LostNodeBrake, "So many nodes are lost at once that nothing is deleted. "+
		"If they are gone for good, delete the claims or raise --lost-node-max-percent.")
}

func (r *Recoverer) warnClaimDeleted(c *model.Claim, pv *model.Volume) {
	r.Events.Warn(c.Subject(), names.LostNodeCleanup, "%s The claim and the PV are deleted, as class %s asks.", r.loss(pv), pv.Class)
}

func (r *Recoverer) warnPVRemoved(pv *model.Volume) {
	r.Events.Warn(pv.Subject(), names.LostNodeCleanup, "%s The PV is removed without deleting the data.", r.loss(pv))
}

// warn speaks on the claim, where its owner will look, or on the PV if there is none.
func (r *Recoverer) warn(pv *model.Volume, reason names.Reason, format string, args ...any) {
	about := pv.Subject()
	if c := r.claimOf(pv); c != nil {
		about = c.Subject()
	}
	r.Events.WarnOnce(about, reason, "%s "+format, append([]any{r.loss(pv)}, args...)...)
}

func (r *Recoverer) loss(pv *model.Volume) string {
	node := "The node"
	if pv.Creator != "" {
		node = "Node " + pv.Creator
	}
	return fmt.Sprintf("%s, which held volume %s, has not existed for %s.", node, pv.Name, r.Grace)
}
