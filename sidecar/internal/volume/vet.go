package volume

import (
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// secretRefs returns the Secrets that a CSI volume's PV refers to, by their kind.
func secretRefs(pv *corev1.PersistentVolume) map[secretKind]*corev1.SecretReference {
	annotated := func(name, namespace string) *corev1.SecretReference {
		return &corev1.SecretReference{Name: pv.Annotations[name], Namespace: pv.Annotations[namespace]}
	}
	source := pv.Spec.CSI
	refs := map[secretKind]*corev1.SecretReference{
		provisionerSecret:       annotated(names.DeletionSecretName, names.DeletionSecretNamespace),
		controllerModifySecret:  annotated(names.ModifySecretName, names.ModifySecretNamespace),
		controllerPublishSecret: source.ControllerPublishSecretRef,
		controllerExpandSecret:  source.ControllerExpandSecretRef,
		nodeStageSecret:         source.NodeStageSecretRef,
		nodePublishSecret:       source.NodePublishSecretRef,
		nodeExpandSecret:        source.NodeExpandSecretRef,
	}
	maps.DeleteFunc(refs, func(_ secretKind, ref *corev1.SecretReference) bool { return ref == nil || ref.Name == "" })
	return refs
}

// SecretsOf returns each Secret that a CSI volume's PV refers to as "namespace/name", sorted.
func SecretsOf(pv *corev1.PersistentVolume) []string {
	secrets := sets.New[string]()
	for _, ref := range secretRefs(pv) {
		secrets.Insert(ref.Namespace + "/" + ref.Name)
	}
	return sets.List(secrets)
}

// UnexpectedSecret returns a Secret of a PV that its class, which may be nil, would not have given it, or "".
func UnexpectedSecret(pv *corev1.PersistentVolume, class *model.Class) string {
	refs := secretRefs(pv)
	for _, kind := range secretKinds {
		if ref := refs[kind]; ref != nil && (class == nil || !kind.couldGive(class.Parameters, pv, ref)) {
			return ref.Namespace + "/" + ref.Name
		}
	}
	return ""
}

func (k secretKind) couldGive(parameters map[string]string, pv *corev1.PersistentVolume, ref *corev1.SecretReference) bool {
	keys, found, _ := k.spelling(parameters)
	if !found || pv.Spec.ClaimRef == nil {
		return false
	}
	// The claim's annotations are gone with it, and its owner could have put any name there.
	if strings.Contains(parameters[keys.name], "pvc.annotations") {
		parameters = labels.Merge(parameters, labels.Set{keys.name: ref.Name})
	}
	claim := &metav1.ObjectMeta{Namespace: pv.Spec.ClaimRef.Namespace, Name: pv.Spec.ClaimRef.Name}
	given, err := k.resolve(parameters, model.VolumeOf(pv).Lineage(), claim)
	return err == nil && *given == *ref
}
