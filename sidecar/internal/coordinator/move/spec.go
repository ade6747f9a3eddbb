package move

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/plan"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// clean returns a name as Kubernetes has it.
func clean(typed string) string { return strings.ToLower(strings.TrimSpace(typed)) }

// Target returns the node that a move asks for, or "" for any.
func Target(move *v1alpha1.VolumeMove) string {
	if to := clean(move.Spec.To); to != names.AnyNode {
		return to
	}
	return ""
}

// AskedClaims returns the keys of the claims that a move names, each once.
func AskedClaims(move *v1alpha1.VolumeMove) (keys []string) {
	for _, name := range move.Spec.Claims {
		if key := cache.Key(clean(move.Spec.Namespace), clean(name)); !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	return keys
}

// Claims returns the keys of the claims that a move names or has taken along.
func Claims(move *v1alpha1.VolumeMove) []string {
	keys := sets.New(AskedClaims(move)...)
	for _, v := range volumesOf(move) {
		keys.Insert(cache.Key(v.Claim.Namespace, v.Claim.Name))
	}
	return sets.List(keys)
}

// volumesOf returns the volumes of a move that is under way, unless its status is damaged.
func volumesOf(move *v1alpha1.VolumeMove) []v1alpha1.Volume {
	if damage(move.Status) != nil {
		return nil
	}
	return move.Status.Try.Volumes
}

// checkSpec returns a Refusal for names that nothing can have.
func checkSpec(spec v1alpha1.VolumeMoveSpec) error {
	if len(validation.IsDNS1123Label(clean(spec.Namespace))) > 0 {
		return plan.Refuse("spec.namespace %.64q is not the name of a namespace", spec.Namespace)
	}
	if len(spec.Claims) == 0 {
		return plan.Refuse("spec.claims is empty")
	}
	for _, name := range spec.Claims {
		if len(validation.IsDNS1123Subdomain(clean(name))) > 0 {
			return plan.Refuse("%.64q in spec.claims is not the name of a claim", name)
		}
	}
	return nil
}

func hasReason(move *v1alpha1.VolumeMove, reason string) bool {
	return clean(move.Spec.Reason) == clean(reason)
}
