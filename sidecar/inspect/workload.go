package inspect

import (
	"context"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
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
	var items []Explanation
	loaded := map[string]*clusterState{}
	for n := range pods.Items {
		item, err := i.explainPod(ctx, &pods.Items[n], loaded)
		if err != nil {
			return Explanation{}, err
		}
		item.Object, item.Namespace = "pod/"+pods.Items[n].Name, namespace
		items = append(items, item)
	}

	e := summarize(items, "pod")
	if len(items) == 0 && ptr.Deref(replicas, 1) > 0 {
		e = stuck("NoPods", fmt.Sprintf("See why its controller makes none: kubectl describe %s %s -n %s", kind, name, namespace), "It has no pods.")
	}
	e.Object, e.Namespace = kind+"/"+name, namespace
	return e, nil
}

// summarize takes the reason of the first item that is stuck, or else of the first that waits.
func summarize(items []Explanation, noun string) Explanation {
	held := slices.DeleteFunc(slices.Clone(items), func(e Explanation) bool { return !e.Stuck })
	e := fine("Bound", "Of its %s, none is held up by storage.", model.Count(len(items), noun))
	if waiting := slices.IndexFunc(items, func(e Explanation) bool { return e.Reason != "Bound" }); len(held) > 0 {
		e = stuck(held[0].Reason, "", "Storage holds up %d of its %s.", len(held), model.Count(len(items), noun))
	} else if waiting >= 0 {
		e.Reason = items[waiting].Reason
	}
	e.Items = items
	return e
}
