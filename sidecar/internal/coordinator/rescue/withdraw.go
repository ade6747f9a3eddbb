package rescue

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// advertises reports whether anything of ours still draws the scheduler to a node.
func (r *Rescuer) advertises(node string) bool {
	return len(r.labelsOn(r.View.Nodes.Get(node))) > 0 || len(r.capacitiesOf(node)) > 0
}

func (r *Rescuer) labelsOn(node *model.Node) client.Fields {
	if node == nil || !r.LabelNodes {
		return nil
	}
	return r.View.LabelsOn(node)
}

func (r *Rescuer) capacitiesOf(node string) []*model.Capacity {
	return slices.DeleteFunc(r.View.CapacitiesBy.Get(names.ManagedBy(node)), func(c *model.Capacity) bool { return c.Publisher != node })
}

func (r *Rescuer) withdraw(ctx context.Context, name string) (errs error) {
	klog.FromContext(ctx).Info("Withdrawing the labels and capacity of a node that cannot answer", "node", name)
	node := r.View.Nodes.Get(name)
	ch, _ := r.challenges.Get(name)
	if ch.sent.IsZero() || r.answered(name, ch) {
		ch = challenge{sent: time.Now(), round: ch.round + 1, capacities: r.capacitiesOf(name)}
	}
	defer func() { r.challenges.Set(name, ch) }()
	if labels := r.labelsOn(node); len(labels) > 0 {
		metadata := client.Fields{"resourceVersion": node.ResourceVersion, "labels": labels}
		err := client.Merge(ctx, r.Client.CoreV1().Nodes(), name, client.Fields{"metadata": metadata})
		if err == nil {
			ch.nodeVersion = node.ResourceVersion
		}
		errs = client.Failure(err, "remove the labels of node "+name)
	}
	for _, c := range r.capacitiesOf(name) {
		err := r.Client.StorageV1().CSIStorageCapacities(c.Namespace).Delete(ctx, c.Name, client.Unchanged(c.UID, c.ResourceVersion))
		errs = errors.Join(errs, client.Failure(err, "delete CSIStorageCapacity "+c.Name))
	}
	return errs
}

// handedBack reports whether another provisioner has published capacity for a
// node since its last heartbeat, as on the way back to external-provisioner.
func (r *Rescuer) handedBack(h *model.Heartbeat) bool {
	return r.View.Registrations.Get(h.Node) != nil &&
		slices.ContainsFunc(r.View.CapacitiesBy.Get(names.ManagedBy(h.Node)), func(c *model.Capacity) bool {
			return c.Publisher == "" && c.Created.After(h.Renewed)
		})
}

// forget deletes a heartbeat, which leaves its node to the other provisioner.
func (r *Rescuer) forget(ctx context.Context, h *model.Heartbeat) error {
	klog.FromContext(ctx).Info("Another provisioner has taken over a node", "node", h.Node)
	err := r.Client.CoordinationV1().Leases(r.View.LeaseNamespace).Delete(ctx, h.Name, client.Unchanged(h.UID, h.ResourceVersion))
	return client.Failure(err, "delete Lease "+h.Name)
}
