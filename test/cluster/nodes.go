package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
)

// nodeIDAnnotation holds a JSON map from driver name to CSI node ID.
const nodeIDAnnotation = "csi.volume.kubernetes.io/nodeid"

// conflictBackoff outlasts sidecars that are labelling the same Node.
var conflictBackoff = wait.Backoff{Steps: 50, Duration: 10 * time.Millisecond, Jitter: 1}

// AddNode creates a Ready node with 16 CPUs, 64 GiB and room for 1,000 pods,
// and its CSINode with no drivers. Its hostname label is its name, or a hash
// if that is too long for a label.
func (c *Cluster) AddNode(ctx context.Context, name string, labels map[string]string, taints ...corev1.Taint) error {
	node := readyNode(name)
	maps.Copy(node.Labels, labels)
	node.Spec.Taints = taints
	node, err := c.Client.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{})
	if err != nil {
		return fmt.Errorf("create node %s: %w", name, err)
	}
	return c.addCSINode(ctx, node)
}

// BootNode does for a Node that an autoscaler has created what its kubelet would: it makes it Ready, and gives it a CSINode.
func (c *Cluster) BootNode(ctx context.Context, name string) error {
	err := c.UpdateNode(ctx, name, func(node *corev1.Node) error {
		metav1.SetMetaDataLabel(&node.ObjectMeta, corev1.LabelHostname, readyNode(name).Labels[corev1.LabelHostname])
		return nil
	})
	if err != nil {
		return err
	}
	status, _ := json.Marshal(map[string]any{"status": map[string]any{"conditions": readyNode(name).Status.Conditions}})
	node, err := c.Client.CoreV1().Nodes().PatchStatus(ctx, name, status)
	if err != nil {
		return err
	}
	return c.addCSINode(ctx, node)
}

func (c *Cluster) addCSINode(ctx context.Context, node *corev1.Node) error {
	// The garbage collector may not have got to an earlier namesake's CSINode.
	name := node.Name
	csiNodes := c.Client.StorageV1().CSINodes()
	if err := csiNodes.Delete(ctx, name, metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("delete the old CSINode %s: %w", name, err)
	}
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: name, UID: node.UID}
	csiNode := &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: name, OwnerReferences: []metav1.OwnerReference{owner}}}
	if _, err := csiNodes.Create(ctx, csiNode, metav1.CreateOptions{}); err != nil {
		return fmt.Errorf("create CSINode %s: %w", name, err)
	}
	return nil
}

func readyNode(name string) *corev1.Node {
	hostname := name
	if len(hostname) > validation.LabelValueMaxLength {
		hostname = shortHash(name)
	}
	room := corev1.ResourceList{
		corev1.ResourceCPU:    resource.MustParse("16"),
		corev1.ResourceMemory: resource.MustParse("64Gi"),
		corev1.ResourcePods:   resource.MustParse("1000"),
	}
	now := metav1.Now()
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name:   name,
			Labels: map[string]string{corev1.LabelHostname: hostname, corev1.LabelOSStable: "linux"},
		},
		Status: corev1.NodeStatus{
			Capacity:    room,
			Allocatable: room,
			Conditions: []corev1.NodeCondition{
				{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: now, LastTransitionTime: now},
			},
		},
	}
}

// DeleteNode deletes a Node. Its CSINode and pods are left to the garbage
// collectors, as in any cluster.
func (c *Cluster) DeleteNode(ctx context.Context, name string) error {
	return c.Client.CoreV1().Nodes().Delete(ctx, name, metav1.DeleteOptions{})
}

// Register does what kubelet does when a driver registers: it gives the Node
// the topology labels and the node ID, then lists the driver in the CSINode.
func (c *Cluster) Register(ctx context.Context, node, driver, nodeID string, topology map[string]string) error {
	err := c.UpdateNode(ctx, node, func(n *corev1.Node) error {
		for key, value := range topology {
			if old, ok := n.Labels[key]; ok && old != value {
				return fmt.Errorf("label %s is %q, but the driver reports %q", key, old, value)
			}
			metav1.SetMetaDataLabel(&n.ObjectMeta, key, value)
		}
		return editNodeIDs(n, func(ids map[string]string) { ids[driver] = nodeID })
	})
	if err != nil {
		return err
	}
	// Entries are immutable, so an earlier one has to go in a write of its own.
	if err := c.listDriver(ctx, node, driver); err != nil {
		return err
	}
	return c.listDriver(ctx, node, driver, storagev1.CSINodeDriver{
		Name: driver, NodeID: nodeID, TopologyKeys: slices.Sorted(maps.Keys(topology)),
	})
}

// Unregister does what kubelet does when a driver goes: the CSINode entry and
// the node ID are removed, and the topology labels stay.
func (c *Cluster) Unregister(ctx context.Context, node, driver string) error {
	if err := c.listDriver(ctx, node, driver); err != nil {
		return err
	}
	return c.UpdateNode(ctx, node, func(n *corev1.Node) error {
		return editNodeIDs(n, func(ids map[string]string) { delete(ids, driver) })
	})
}

// UpdateNode edits a Node's metadata or spec, again after each conflict.
func (c *Cluster) UpdateNode(ctx context.Context, name string, edit func(*corev1.Node) error) error {
	return update(ctx, c.Client.CoreV1().Nodes(), name, edit)
}

// listDriver replaces whatever a CSINode says about a driver with entries.
func (c *Cluster) listDriver(ctx context.Context, node, driver string, entries ...storagev1.CSINodeDriver) error {
	return update(ctx, c.Client.StorageV1().CSINodes(), node, func(n *storagev1.CSINode) error {
		others := slices.DeleteFunc(n.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driver })
		n.Spec.Drivers = append(others, entries...)
		return nil
	})
}

func editNodeIDs(node *corev1.Node, edit func(map[string]string)) error {
	ids := map[string]string{}
	if encoded, ok := node.Annotations[nodeIDAnnotation]; ok {
		if err := json.Unmarshal([]byte(encoded), &ids); err != nil {
			return err
		}
	}
	edit(ids)
	if len(ids) == 0 {
		delete(node.Annotations, nodeIDAnnotation)
		return nil
	}
	encoded, err := json.Marshal(ids)
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, nodeIDAnnotation, string(encoded))
	return err
}

type updater[T any] interface {
	Get(context.Context, string, metav1.GetOptions) (T, error)
	Update(context.Context, T, metav1.UpdateOptions) (T, error)
}

func update[T any](ctx context.Context, api updater[T], name string, edit func(T) error) error {
	return retry.RetryOnConflict(conflictBackoff, func() error {
		object, err := api.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if err := edit(object); err != nil {
			return err
		}
		_, err = api.Update(ctx, object, metav1.UpdateOptions{})
		return err
	})
}
