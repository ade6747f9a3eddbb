package kept

import (
	"context"
	"time"

	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// recheck is when a write is looked at again. It may have lost to another, or admission may have undone it.
const recheck = time.Second

// A Marker writes the autoscalers' annotations for one driver.
type Marker struct {
	nodes  typedcorev1.NodeInterface
	driver string
	grace  time.Duration
	// empty times the nodes that have nothing to keep, and deleting those that have only volumes that are being deleted.
	empty, deleting loop.Timers[string]
	repeats         *loop.Damper
}

// NewMarker returns a marker that protects a node at once, and lets it go when it has been
// empty for grace. So claims that come and go cost no writes, and a PV that is made again leaves no gap.
func NewMarker(nodes typedcorev1.NodeInterface, driver string, grace time.Duration) *Marker {
	return &Marker{nodes: nodes, driver: driver, grace: grace, repeats: loop.NewDamper(4, 30*time.Second)}
}

// Sync brings a node's annotations in line with its data, and says when to call it again.
// Unless complete is set, the node may have more than data says, and is not let go.
func (m *Marker) Sync(ctx context.Context, node *model.Node, data Data, complete bool) (again time.Duration, err error) {
	if data.Deleting == 0 {
		m.deleting.Delete(node.Name)
	}
	if data != (Data{}) {
		m.empty.Delete(node.Name)
		return m.protect(ctx, node, data)
	}
	switch {
	case !Marked(node, m.driver):
		m.empty.Delete(node.Name)
		return 0, nil
	case !complete:
		m.empty.Delete(node.Name)
		return loop.ResyncPeriod, nil
	}
	if left := m.empty.Left(node.Name, m.grace); left > 0 {
		return left, nil
	}
	return m.write(ctx, node, Unprotect(node, m.driver))
}

// Forget drops what is known of a node that is gone.
func (m *Marker) Forget(node string) {
	m.empty.Delete(node)
	m.deleting.Delete(node)
}

func (m *Marker) protect(ctx context.Context, node *model.Node, data Data) (time.Duration, error) {
	if !data.Lasting() {
		// Every ephemeral volume passes through here. One that stays was refused by the deletion gate, or by its driver.
		if left := m.deleting.Left(node.Name, m.grace); left > 0 {
			return left, nil
		}
	}
	return m.write(ctx, node, Protect(node, m.driver))
}

func (m *Marker) write(ctx context.Context, node *model.Node, annotations client.Fields) (time.Duration, error) {
	if len(annotations) == 0 {
		return 0, nil
	}
	step := node.Name + string(client.Patch(annotations))
	if err := m.repeats.Check(step); err != nil {
		return 0, err
	}
	klog.FromContext(ctx).V(2).Info("Changing the autoscalers' annotations", "node", node.Name, "annotations", annotations)
	metadata := client.Fields{"resourceVersion": node.ResourceVersion, "annotations": annotations}
	err := client.Merge(ctx, m.nodes, node.Name, client.Fields{"metadata": metadata})
	if err == nil {
		m.repeats.Count(step)
	}
	return recheck, client.Failure(err, "annotate node "+node.Name)
}
