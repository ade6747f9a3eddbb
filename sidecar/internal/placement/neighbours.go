package placement

import (
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	resourcehelpers "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"
)

// Crowded says why pod cannot run beside the pods that node has now, or returns
// "". It covers resource requests and required anti-affinity. Pods that this
// one could preempt are not in its way.
func Crowded(pod *corev1.Pod, node *corev1.Node, neighbours []corev1.Pod) string {
	left := node.Status.Allocatable.DeepCopy()
	for i := range neighbours {
		other := &neighbours[i]
		if finished(other) || priority(other) < priority(pod) {
			continue
		}
		if shuns(pod, other, node) || shuns(other, pod, node) {
			return fmt.Sprintf("anti-affinity keeps it from pod %s/%s", other.Namespace, other.Name)
		}
		for name, used := range requests(other) {
			if quantity, offered := left[name]; offered {
				quantity.Sub(used)
				left[name] = quantity
			}
		}
	}
	asked := requests(pod)
	for _, name := range slices.Sorted(maps.Keys(asked)) {
		if want, have := asked[name], left[name]; !want.IsZero() && want.Cmp(have) > 0 {
			return fmt.Sprintf("it requests %s of %s, and %s is left", &want, name, &have)
		}
	}
	return ""
}

func requests(pod *corev1.Pod) corev1.ResourceList {
	list := resourcehelpers.PodRequests(pod, resourcehelpers.PodResourcesOptions{})
	list[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	return list
}

func finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func priority(pod *corev1.Pod) int32 { return ptr.Deref(pod.Spec.Priority, 0) }

// shuns reports whether a's required anti-affinity rules out sharing node with b.
// Terms that select namespaces by label are left to the scheduler.
func shuns(a, b *corev1.Pod, node *corev1.Node) bool {
	if a.Spec.Affinity == nil || a.Spec.Affinity.PodAntiAffinity == nil {
		return false
	}
	return slices.ContainsFunc(a.Spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution, func(term corev1.PodAffinityTerm) bool {
		_, applies := node.Labels[term.TopologyKey]
		ownNamespace := len(term.Namespaces) == 0 && term.NamespaceSelector == nil && a.Namespace == b.Namespace
		selector, err := metav1.LabelSelectorAsSelector(term.LabelSelector)
		return applies && (ownNamespace || slices.Contains(term.Namespaces, b.Namespace)) && err == nil && selector.Matches(labels.Set(b.Labels))
	})
}
