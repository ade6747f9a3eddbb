package rescue

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A proof confirms a node's failure with live reads.
type proof func(ctx context.Context, node string) (bool, error)

func (r *Rescuer) stillGone(ctx context.Context, node string) (bool, error) {
	if len(validation.IsDNS1123Subdomain(node)) > 0 {
		return true, nil // Anyone can write the annotation, and this is no node's name.
	}
	_, err := r.Client.CoreV1().Nodes().Get(ctx, node, metav1.GetOptions{})
	return notFound(err)
}

func (r *Rescuer) stillSilent(h *model.Heartbeat) proof {
	return func(ctx context.Context, _ string) (bool, error) {
		lease, err := r.Client.CoordinationV1().Leases(r.View.LeaseNamespace).Get(ctx, h.Name, metav1.GetOptions{})
		if err != nil {
			_, err = notFound(err)
			return false, err
		}
		return lease.ResourceVersion == h.ResourceVersion, nil
	}
}

func (r *Rescuer) stillUnheard(ctx context.Context, node string) (bool, error) {
	_, err := r.Client.CoordinationV1().Leases(r.View.LeaseNamespace).Get(ctx, names.HeartbeatLease(r.View.Driver, node), metav1.GetOptions{})
	return notFound(err)
}

func (r *Rescuer) stillDriverless(ctx context.Context, node string) (bool, error) {
	if absent, err := r.stillUnheard(ctx, node); !absent {
		return false, err
	}
	csiNode, err := r.Client.StorageV1().CSINodes().Get(ctx, node, metav1.GetOptions{})
	if err != nil {
		return notFound(err)
	}
	return model.RegistrationOf(r.View.Driver)(csiNode) == nil, nil
}

// notFound separates an answer that something is absent from a failure to answer.
func notFound(err error) (bool, error) {
	if apierrors.IsNotFound(err) {
		return true, nil
	}
	return false, err
}
