package retire

import (
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func (r *Retirer) warnStillNeeded(pv *model.Volume, why string) {
	r.Events.WarnOnce(pv.Subject(), names.SourceKept, "Claim %s has moved away from this volume, which is kept as %s. It is deleted after that.", pv.RetiredFrom(), why)
}

func (r *Retirer) warnLastCopy(pv *model.Volume, note string) {
	r.Events.WarnOnce(pv.Subject(), names.LastCopyKept, "This volume is a copy of PV %s. %s To use it, point its claimRef at a claim, with no UID.", pv.StandsFor(), note)
}
