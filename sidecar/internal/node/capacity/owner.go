package capacity

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/metadata"
)

// FindOwners returns the owner for capacity objects: none for a negative level,
// the pod for 0, its controller for 1, and so on up.
func FindOwners(ctx context.Context, api metadata.Interface, namespace, pod string, level int) ([]metav1.OwnerReference, error) {
	if level < 0 {
		return nil, nil
	}
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: pod}
	for step := range max(level, 1) {
		resource, _ := meta.UnsafeGuessKindToResource(schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind))
		object, err := api.Resource(resource).Namespace(namespace).Get(ctx, owner.Name, metav1.GetOptions{})
		if err != nil {
			return nil, fmt.Errorf("read %s %s/%s: %w", owner.Kind, namespace, owner.Name, err)
		}
		switch controller := metav1.GetControllerOf(object); {
		case level == 0:
			owner.UID = object.UID
		case controller == nil:
			return nil, fmt.Errorf("%w: %s %s/%s has no controller, so the highest level is %d",
				ErrNoOwner, owner.Kind, namespace, owner.Name, step)
		default:
			owner = *controller
		}
	}
	owner.Controller = new(true)
	owner.BlockOwnerDeletion = nil
	return []metav1.OwnerReference{owner}, nil
}

// ErrNoOwner means that the chain of controllers ends below the level asked for.
var ErrNoOwner = errors.New("--capacity-ownerref-level is too high")
