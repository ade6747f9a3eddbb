package volume

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedstoragev1 "k8s.io/client-go/kubernetes/typed/storage/v1"
	"k8s.io/utils/ptr"
)

// Order starts the order for a claim, with its VolumeAttributesClass if it names one.
func (p *Planner) Order(
	ctx context.Context, api typedstoragev1.VolumeAttributesClassesGetter, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass,
) (Order, error) {
	order := Order{Claim: claim, Class: class}
	name := ptr.Deref(claim.Spec.VolumeAttributesClassName, "")
	if name == "" || !p.settings.AttributesClasses {
		return order, nil
	}
	var err error
	if order.Attributes, err = api.VolumeAttributesClasses().Get(ctx, name, metav1.GetOptions{}); err != nil {
		return Order{}, fmt.Errorf("read VolumeAttributesClass %s: %w", name, err)
	}
	return order, nil
}
