package volume

import (
	"fmt"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A secretKind is one of the secrets that a class can name.
type secretKind struct {
	// key is the middle of "csi.storage.k8s.io/<key>-secret-name".
	key string
	// legacy starts the deprecated spelling, if there is one.
	legacy string
}

var (
	provisionerSecret       = secretKind{"provisioner", "csiProvisionerSecret"}
	controllerPublishSecret = secretKind{"controller-publish", "csiControllerPublishSecret"}
	nodeStageSecret         = secretKind{"node-stage", "csiNodeStageSecret"}
	nodePublishSecret       = secretKind{"node-publish", "csiNodePublishSecret"}
	controllerExpandSecret  = secretKind{key: "controller-expand"}
	nodeExpandSecret        = secretKind{key: "node-expand"}
	controllerModifySecret  = secretKind{key: "controller-modify"}

	secretKinds = []secretKind{
		provisionerSecret, controllerPublishSecret, nodeStageSecret, nodePublishSecret,
		controllerExpandSecret, nodeExpandSecret, controllerModifySecret,
	}
)

// keyPair names the two parameters that together refer to a secret.
type keyPair struct{ name, namespace string }

var fallbackKeys = keyPair{prefix + "secret-name", prefix + "secret-namespace"}

func (k secretKind) keys() keyPair {
	return keyPair{prefix + k.key + "-secret-name", prefix + k.key + "-secret-namespace"}
}

func (p keyPair) in(parameters map[string]string) bool {
	_, name := parameters[p.name]
	_, namespace := parameters[p.namespace]
	return name || namespace
}

// spelling returns the parameters that give this kind of secret, if any do.
func (k secretKind) spelling(parameters map[string]string) (keys keyPair, found bool, err error) {
	current, legacy := k.keys(), keyPair{k.legacy + "Name", k.legacy + "Namespace"}
	usesLegacy := k.legacy != "" && legacy.in(parameters)
	switch {
	case usesLegacy && current.in(parameters):
		return keyPair{}, false, fmt.Errorf("the class gives the %s secret both as %s and as %s; keep one", k.key, current.name, legacy.name)
	case usesLegacy:
		return legacy, true, nil
	case current.in(parameters):
		return current, true, nil
	}
	return fallbackKeys, fallbackKeys.in(parameters), nil
}

// resolve returns the secret of this kind for one volume, or nil if the class names none.
func (k secretKind) resolve(parameters map[string]string, pvName string, claim metav1.Object) (*corev1.SecretReference, error) {
	keys, found, err := k.spelling(parameters)
	if !found {
		return nil, err
	}
	if parameters[keys.name] == "" || parameters[keys.namespace] == "" {
		return nil, fmt.Errorf("the class must give both %s and %s, and neither may be empty", keys.name, keys.namespace)
	}

	// A claim's owner chooses its name and annotations, so they may not choose the namespace.
	tokens := map[string]string{"pv.name": pvName, "pvc.namespace": claim.GetNamespace()}
	namespace, err := expand(parameters[keys.namespace], tokens, validation.IsDNS1123Label)
	if err != nil {
		return nil, fmt.Errorf("parameter %s: %w", keys.namespace, err)
	}
	tokens["pvc.name"] = claim.GetName()
	for key, value := range claim.GetAnnotations() {
		tokens["pvc.annotations['"+key+"']"] = value
	}
	name, err := expand(parameters[keys.name], tokens, validation.IsDNS1123Subdomain)
	if err != nil {
		return nil, fmt.Errorf("parameter %s: %w", keys.name, err)
	}
	return &corev1.SecretReference{Name: name, Namespace: namespace}, nil
}

// expand replaces each ${token} once: what a token stands for is never expanded again.
func expand(template string, tokens map[string]string, faults func(string) []string) (string, error) {
	var unresolved []string
	result := os.Expand(template, func(token string) string {
		value, known := tokens[token]
		if !known {
			unresolved = append(unresolved, "${"+token+"}")
		}
		return value
	})
	if len(unresolved) > 0 {
		return "", fmt.Errorf("%q has no value for %s", template, strings.Join(unresolved, ", "))
	}
	if found := faults(result); len(found) > 0 {
		return "", fmt.Errorf("%q gives %q, which is not a valid name: %s", template, result, found[0])
	}
	return result, nil
}

// DeletionSecret returns the secret for deleting pv, or nil. It comes from the
// PV's annotations, or from the class's parameters for a PV too old to have them.
func DeletionSecret(pv *corev1.PersistentVolume, classParameters map[string]string) (*corev1.SecretReference, error) {
	name, hasName := pv.Annotations[names.DeletionSecretName]
	namespace, hasNamespace := pv.Annotations[names.DeletionSecretNamespace]
	switch {
	case name != "" && namespace != "":
		return &corev1.SecretReference{Name: name, Namespace: namespace}, nil
	case (hasName && hasNamespace) || pv.Spec.ClaimRef == nil:
		return nil, nil
	}
	claim := &metav1.ObjectMeta{Namespace: pv.Spec.ClaimRef.Namespace, Name: pv.Spec.ClaimRef.Name}
	return provisionerSecret.resolve(classParameters, pv.Name, claim)
}

// ModifySecret returns the secret for changing a volume's attributes, or nil. Without one of its own, it is that for expansion.
func ModifySecret(pv *corev1.PersistentVolume) *corev1.SecretReference {
	name, namespace := pv.Annotations[names.ModifySecretName], pv.Annotations[names.ModifySecretNamespace]
	if name != "" && namespace != "" {
		return &corev1.SecretReference{Name: name, Namespace: namespace}
	}
	return pv.Spec.CSI.ControllerExpandSecretRef
}
