package move

import (
	"cmp"
	"context"
	"errors"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
)

// fence makes the claims' PVs again so that they admit no node, and then stops the pods. In that order,
// no successor is sent to the old node. Kubelet reads a new pod's PV live, so none can mount the volume from then on.
func (r *run) fence(ctx context.Context) (v1alpha1.Phase, error) {
	// A PV that is attached stays until its pod has gone. It is detached from its claim by then, so kubelet refuses it too.
	held := r.each(func(p part) error {
		if p.Original == nil {
			return nil
		}
		return r.reshape(ctx, p, fenced)
	})
	if held != nil && !errors.As(held, new(waiting)) {
		return "", held
	}
	if err := r.clearSources(ctx); err != nil {
		return "", err
	}
	if held == nil {
		r.try().LastPassAt = new(metav1.NewMicroTime(time.Now().Truncate(time.Microsecond)))
	}
	return v1alpha1.Syncing, held
}

// clearSources returns nil once no pod has an old volume. One that the scheduler sent there just before the fence is evicted too.
func (r *run) clearSources(ctx context.Context) error {
	pods, err := r.users(ctx)
	if len(pods) == 0 {
		return err
	}
	stopping := waiting{what: "pod " + pods[0].Name + " to stop"}
	for _, pod := range pods {
		err := r.evict(ctx, pod, false)
		if errors.As(err, new(waiting)) && r.status.EvictedAt != nil && r.undoable() {
			return undo(v1alpha1.Failed, "the pods that share its claims may not all be down at once: it was %v", err)
		}
		if err != nil {
			return err
		}
		r.status.EvictedAt = cmp.Or(r.status.EvictedAt, now())
		// Only the pods that were there from the start get their grace periods on top, or a stream of new ones could hold the fence up.
		first := !r.status.EvictedAt.Before(&pod.CreationTimestamp)
		if first && pod.DeletionTimestamp != nil && pod.DeletionTimestamp.After(stopping.until) {
			stopping.until = pod.DeletionTimestamp.Time
		}
	}
	return stopping
}
