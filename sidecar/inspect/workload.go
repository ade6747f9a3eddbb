package inspect

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
)

// ExplainStatefulSet explains each pod of a StatefulSet.
func (i *Inspector) ExplainStatefulSet(ctx context.Context, namespace, name string) (Explanation, error) {
	set, err := i.cluster.API.AppsV1().StatefulSets(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return Explanation{}, err
	}
	return i.explainWorkload(ctx, "statefulset", set, set.Spec.Selector, set.Spec.Replicas)
}

// ExplainDeployment explains each pod of a Deployment.
func (i *Inspector) ExplainDeployment(ctx context.Context, namespace, name string) (Explanation, error) {
	deployment, err := i.cluster.API.AppsV1().Deployments(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return Explanation{}, err
	}
	return i.explainWorkload(ctx, "deployment", deployment, deployment.Spec.Selector, deployment.Spec.Replicas)
}

func (i *Inspector) explainWorkload(ctx context.Context, kind string, workload metav1.Object, selector *metav1.LabelSelector, replicas *int32) (Explanation, error) {
	namespace, name := workload.GetNamespace(), workload.GetName()
	matching, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		return Explanation{}, err
	}
	pods, err := i.cluster.API.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: matching.String()})
	if err != nil {
		return Explanation{}, fmt.Errorf("list pods: %w", err)
	}
	q := i.inquire()
	var findings []diagnosis.Finding
	var items []Explanation
	for n := range pods.Items {
		f, err := q.pod(ctx, &pods.Items[n])
		if err != nil {
			return Explanation{}, err
		}
		findings = append(findings, f)
		items = append(items, explanationOf("pod", namespace, pods.Items[n].Name, f))
	}
	e := q.explanation(kind, namespace, name, diagnosis.Workload(kind, namespace, name, ptr.Deref(replicas, 1), findings))
	e.Items = items
	return e, nil
}
