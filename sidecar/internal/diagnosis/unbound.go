package diagnosis

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// unbound explains a claim that names a PV, and is Pending or Lost.
func (q Case) unbound() Finding {
	c, pv := q.Claim, q.PV
	mismatch := q.Warnings.last("VolumeMismatch")
	switch {
	case pv == nil && q.Lost:
		return q.pvMissing()
	case pv == nil:
		return stuck(PVMissing, "Create that PV, or create the claim again without spec.volumeName to get a new volume.",
			"Claim %s names PV %s, which does not exist.", c.Name, c.Volume)
	case pv.Terminating:
		return stuck(PVUnavailable, "Create the claim again with another spec.volumeName, or none.", "Claim %s names PV %s, which is being deleted.", c.Name, pv.Name)
	case pv.Released && pv.Deletable:
		return stuck(PVUnavailable, fmt.Sprintf("If the data still exists, set the PV's reclaim policy to Retain at once. Then: %s", q.rebind(pv)),
			"Claim %s names PV %s, which is Released and due for deletion.", c.Name, pv.Name)
	case pv.Released:
		return stuck(PVUnavailable, "To give this claim the PV and its data: "+q.rebind(pv),
			"Claim %s names PV %s, which is Released: it still refers to the deleted claim %s.", c.Name, pv.Name, pv.Claim)
	case pv.Claim != "" && (pv.Claim != c.Key() || (pv.ClaimUID != "" && pv.ClaimUID != c.UID)):
		return stuck(PVUnavailable, "Create the claim again with another spec.volumeName, or none.",
			"Claim %s names PV %s, which belongs to another claim, %s.", c.Name, pv.Name, pv.Claim)
	case mismatch != nil:
		return stuck(PVUnavailable, "Create the claim again with the PV's class, size, access modes and volume mode.", "Claim %s: %s.", c.Name, mismatch.Message)
	case q.waited() > DefaultGrace && q.Now.Sub(q.PVCreated) > DefaultGrace:
		return stuck(StillPending, "Check that kube-controller-manager is running, and that the PV's claimRef has the claim's UID.",
			"Claim %s names PV %s, but Kubernetes has not bound them.", c.Name, c.Volume)
	}
	return fineAs(Provisioning, "Kubernetes is binding claim %s to PV %s.", c.Name, c.Volume)
}

func (q Case) rebind(pv *model.Volume) string {
	return fmt.Sprintf(`kubectl patch pv %s --type=merge -p '{"spec":{"claimRef":{"namespace":%q,"name":%q,"uid":%q}}}'`, pv.Name, q.Claim.Namespace, q.Claim.Name, q.Claim.UID)
}

func (q Case) pvMissing() Finding {
	return stuck(PVMissing, "If its node still has the volume, run: "+owner.AdoptCommand(cmp.Or(q.Claim.Selected, "NAME"))+". Otherwise delete the claim.",
		"Claim %s is bound to PV %s, which does not exist.", q.Claim.Name, q.Claim.Volume)
}

// terminating explains a claim that is being deleted.
func (q Case) terminating() Finding {
	advice := "Delete the pods that mount it."
	others := slices.DeleteFunc(slices.Clone(q.Finalizers), func(f string) bool { return f == "kubernetes.io/pvc-protection" || f == names.CloneFinalizer })
	if len(others) > 0 {
		advice += " It is also held by the controllers behind these finalizers: " + strings.Join(others, ", ") + "."
	}
	return stuck(Terminating, advice, "Claim %s is being deleted, and goes once nothing uses it.", q.Claim.Name)
}

// waited returns how long the claim has been wanted.
func (q Case) waited() time.Duration {
	waited := since(q.Now, q.Claim.Created)
	if q.Pod != nil {
		waited = min(waited, since(q.Now, q.Pod.Created))
	}
	return waited
}
