package inspect

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// unbound explains a claim that names a PV, and is Pending or Lost.
func (q inquiry) unbound(ctx context.Context) (Explanation, error) {
	c := q.claim
	object, err := q.cluster.API.CoreV1().PersistentVolumes().Get(ctx, c.Volume, metav1.GetOptions{})
	switch lost := q.object.Status.Phase == corev1.ClaimLost; {
	case apierrors.IsNotFound(err) && lost:
		return q.pvMissing(), nil
	case apierrors.IsNotFound(err):
		return stuck("PVMissing", "Create that PV, or create the claim again without spec.volumeName to get a new volume.",
			"Claim %s names PV %s, which does not exist.", c.Name, c.Volume), nil
	case err != nil:
		return Explanation{}, err
	}

	switch pv := model.VolumeOf(object); {
	case pv.Terminating:
		return stuck("PVUnavailable", "Create the claim again with another spec.volumeName, or none.", "Claim %s names PV %s, which is being deleted.", c.Name, pv.Name), nil
	case pv.Released && pv.Deletable:
		return stuck("PVUnavailable", fmt.Sprintf("If the data still exists, set the PV's reclaim policy to Retain at once. Then: %s", q.rebind(pv)),
			"Claim %s names PV %s, which is Released and due for deletion.", c.Name, pv.Name), nil
	case pv.Released:
		return stuck("PVUnavailable", "To give this claim the PV and its data: "+q.rebind(pv),
			"Claim %s names PV %s, which is Released: it still refers to the deleted claim %s.", c.Name, pv.Name, pv.Claim), nil
	case pv.Claim != "" && (pv.Claim != c.Key() || (pv.ClaimUID != "" && pv.ClaimUID != c.UID)):
		return stuck("PVUnavailable", "Create the claim again with another spec.volumeName, or none.",
			"Claim %s names PV %s, which belongs to another claim, %s.", c.Name, pv.Name, pv.Claim), nil
	}
	mismatch, err := q.lastWarning(ctx, "VolumeMismatch")
	switch {
	case mismatch != nil:
		return stuck("PVUnavailable", "Create the claim again with the PV's class, size, access modes and volume mode.", "Claim %s: %s.", c.Name, mismatch.Message), nil
	case q.waited() > survey.DefaultGrace && time.Since(object.CreationTimestamp.Time) > survey.DefaultGrace:
		return stuck("StillPending", "Check that kube-controller-manager is running, and that the PV's claimRef has the claim's UID.",
			"Claim %s names PV %s, but Kubernetes has not bound them.", c.Name, c.Volume), err
	}
	return fine("Provisioning", "Kubernetes is binding claim %s to PV %s.", c.Name, c.Volume), err
}

func (q inquiry) rebind(pv *model.Volume) string {
	return fmt.Sprintf(`kubectl patch pv %s --type=merge -p '{"spec":{"claimRef":{"namespace":%q,"name":%q,"uid":%q}}}'`, pv.Name, q.claim.Namespace, q.claim.Name, q.claim.UID)
}

func (q inquiry) pvMissing() Explanation {
	return stuck("PVMissing", "If its node still has the volume, run: "+owner.AdoptCommand(cmp.Or(q.claim.Selected, "NAME"))+". Otherwise delete the claim.",
		"Claim %s is bound to PV %s, which does not exist.", q.claim.Name, q.claim.Volume)
}

// terminating explains a claim that is being deleted.
func (q inquiry) terminating() Explanation {
	advice := "Delete the pods that mount it."
	others := slices.DeleteFunc(slices.Clone(q.object.Finalizers), func(f string) bool { return f == "kubernetes.io/pvc-protection" || f == names.CloneFinalizer })
	if len(others) > 0 {
		advice += " It is also held by the controllers behind these finalizers: " + strings.Join(others, ", ") + "."
	}
	return stuck("Terminating", advice, "Claim %s is being deleted, and goes once nothing uses it.", q.claim.Name)
}

// waited returns how long the claim has been wanted, by this machine's clock.
func (q inquiry) waited() time.Duration {
	waited := time.Since(q.object.CreationTimestamp.Time)
	if q.pod != nil {
		waited = min(waited, time.Since(q.pod.CreationTimestamp.Time))
	}
	return waited.Round(time.Second)
}
