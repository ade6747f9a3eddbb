package model

import (
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Node is a Node.
type Node struct {
	Name            string
	UID             types.UID
	ResourceVersion string
	Labels          map[string]string
	Taints          []corev1.Taint
	Allocatable     corev1.ResourceList
	Cordoned        bool
	NotReady        bool
	Drain           DrainState
	// Retention has the autoscalers' annotations that keep a node, and the drivers' marks that answer for them.
	Retention map[string]string
	// Created is by the API server's clock.
	Created time.Time
	// ListRequest is what the adopt command asks of the node. Only its own sidecar reads that.
	ListRequest string
}

// NodeOf reads a node.
func NodeOf(node *corev1.Node) *Node {
	labels := make(map[string]string, len(node.Labels))
	for key, value := range node.Labels {
		labels[intern(key)] = intern(value)
	}
	return &Node{
		Name:            node.Name,
		UID:             node.UID,
		ResourceVersion: node.ResourceVersion,
		Created:         node.CreationTimestamp.Time,
		Labels:          labels,
		Retention:       retentionOf(node),
		Taints:          node.Spec.Taints,
		Allocatable:     node.Status.Allocatable,
		Drain:           drainStateOf(node),
		Cordoned:        node.Spec.Unschedulable,
		NotReady: slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue
		}),
	}
}

func retentionOf(node *corev1.Node) map[string]string {
	retention := map[string]string{}
	for key, value := range node.Annotations {
		if key == names.DoNotDisrupt || key == names.ScaleDownDisabled || strings.HasPrefix(key, names.RetainMarkPrefix) {
			retention[intern(key)] = intern(value)
		}
	}
	return retention
}

// Starting reports whether the node has a startup taint for driver.
func (n *Node) Starting(driver string) bool {
	return slices.ContainsFunc(n.Taints, func(t corev1.Taint) bool { return names.IsStartupTaint(t.Key, driver) })
}

// SameNode reports whether two versions of a node, either of which may be nil,
// differ in nothing that we read. Most updates of a Node are status updates.
func SameNode(a, b *Node) bool {
	if a == nil || b == nil {
		return a == b
	}
	sameState := a.Cordoned == b.Cordoned && a.NotReady == b.NotReady
	sameTaint := func(x, y corev1.Taint) bool { return x.MatchTaint(&y) && x.Value == y.Value }
	sameMarks := maps.Equal(a.Labels, b.Labels) && slices.EqualFunc(a.Taints, b.Taints, sameTaint)
	return a.UID == b.UID && sameState && sameMarks
}
