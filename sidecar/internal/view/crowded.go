package view

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// Crowded says why a node's running pods leave no place for pod, or returns "".
// A view does not hold running pods, so this reads them live.
func Crowded(ctx context.Context, api typedcorev1.CoreV1Interface, pod *model.Pod, nodeName string) (string, error) {
	full, err := api.Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{})
	if err != nil {
		return "", fmt.Errorf("read pod %s/%s: %w", pod.Namespace, pod.Name, err)
	}
	node, err := api.Nodes().Get(ctx, nodeName, metav1.GetOptions{})
	if err != nil {
		return "", fmt.Errorf("read node %s: %w", nodeName, err)
	}
	there := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", nodeName).String()}
	neighbours, err := api.Pods(metav1.NamespaceAll).List(ctx, there)
	if err != nil {
		return "", fmt.Errorf("list the pods on node %s: %w", nodeName, err)
	}
	if why := placement.Crowded(full, node, neighbours.Items); why != "" {
		return fmt.Sprintf("pod %s does not fit, as %s", pod.Name, why), nil
	}
	return "", nil
}
