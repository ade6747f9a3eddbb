package model

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/component-helpers/storage/ephemeral"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/mirror"
)

// A Node is a Node.
type Node struct {
	Name            string
	UID             types.UID
	ResourceVersion string
	Labels          map[string]string
	Taints          []corev1.Taint
	Cordoned        bool
	NotReady        bool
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
		Labels:          labels,
		Taints:          node.Spec.Taints,
		Cordoned:        node.Spec.Unschedulable,
		NotReady: slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue
		}),
	}
}

// Tainted reports whether the node has a taint with this key.
func (n *Node) Tainted(key string) bool {
	return slices.ContainsFunc(n.Taints, func(t corev1.Taint) bool { return t.Key == key })
}

// SameNode reports whether two versions of a node, either of which may be nil,
// differ in nothing that we read. Most updates of a Node are status updates.
func SameNode(a, b *Node) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.UID == b.UID && a.Cordoned == b.Cordoned && a.NotReady == b.NotReady && maps.Equal(a.Labels, b.Labels) &&
		slices.EqualFunc(a.Taints, b.Taints, func(x, y corev1.Taint) bool { return x.MatchTaint(&y) && x.Value == y.Value })
}

// A Pod is a pod that mounts claims.
type Pod struct {
	Namespace, Name string
	UID             types.UID
	// Claims are the names of the claims that it mounts.
	Claims      []string
	Affinity    nodeaffinity.RequiredNodeAffinity
	Tolerations []corev1.Toleration
	// Replaceable pods belong to a StatefulSet, which recreates them and their claims.
	Replaceable bool
}

// PodOf reads a pod. It returns nil for one that mounts no claim or will never run again.
func PodOf(pod *corev1.Pod) *Pod {
	var claims []string
	for i, volume := range pod.Spec.Volumes {
		switch {
		case volume.PersistentVolumeClaim != nil:
			claims = append(claims, volume.PersistentVolumeClaim.ClaimName)
		case volume.Ephemeral != nil:
			claims = append(claims, ephemeral.VolumeClaimName(pod, &pod.Spec.Volumes[i]))
		}
	}
	if len(claims) == 0 || pod.DeletionTimestamp != nil || pod.Status.Phase == corev1.PodFailed {
		return nil
	}
	slices.Sort(claims)
	owner := metav1.GetControllerOfNoCopy(pod)
	return &Pod{
		Namespace:   pod.Namespace,
		Name:        pod.Name,
		UID:         pod.UID,
		Claims:      slices.Compact(claims),
		Affinity:    nodeaffinity.GetRequiredNodeAffinity(pod),
		Tolerations: pod.Spec.Tolerations,
		Replaceable: owner != nil && owner.Kind == "StatefulSet",
	}
}

// ClaimKeys returns the keys of the claims that the pod mounts.
func (p *Pod) ClaimKeys() []string {
	keys := make([]string, len(p.Claims))
	for i, name := range p.Claims {
		keys[i] = mirror.Key(p.Namespace, name)
	}
	return keys
}
