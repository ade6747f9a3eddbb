package move

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/plan"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// liveCluster is the cluster of a coordinator.
type liveCluster struct {
	client.Live
	planner *plan.Planner
}

func (c liveCluster) Users(ctx context.Context, v *v1alpha1.Volume) (users []*corev1.Pod, err error) {
	pods := c.API.Pods(v.Claim.Namespace)
	onNode, err := pods.List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", v.From).String()})
	if err != nil {
		return nil, fmt.Errorf("list pods: %w", err)
	}
	for i := range onNode.Items {
		if model.Mounts(&onNode.Items[i], v.Claim.Name) {
			users = append(users, &onNode.Items[i])
		}
	}
	// A pending pod whose ephemeral volume is on the old node could not follow.
	view := c.planner.View
	stays := func(claim *model.Claim) bool { return claim.Ephemeral && view.NodeOf(claim) == v.From }
	for _, pending := range view.PodsMounting(cache.Key(v.Claim.Namespace, v.Claim.Name)) {
		if pending.Node != "" || !slices.ContainsFunc(view.Mounted(pending), stays) {
			continue
		}
		pod, err := client.Get(ctx, pods, pending.Name)
		if err != nil {
			return nil, err
		}
		if pod != nil && pod.UID == pending.UID {
			users = append(users, pod)
		}
	}
	return users, nil
}

func (c liveCluster) WhyNotEvict(ctx context.Context, pod *corev1.Pod) (string, error) {
	return c.planner.WhyNotEvict(ctx, pod.Namespace, ptr.Deref(metav1.GetControllerOf(pod), metav1.OwnerReference{}))
}

// evictionLabels let our evictions pass the webhook, and the chart's policy pick them out: its check is too costly to run on everyone's.
var evictionLabels = map[string]string{names.ManagedByLabel: names.Manager}

// Evict does not let the client wait out a refusal, which would hold a worker.
func (c liveCluster) Evict(ctx context.Context, pod *corev1.Pod, dryRun bool) error {
	eviction := &policyv1.Eviction{
		ObjectMeta:    metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, Labels: evictionLabels},
		DeleteOptions: metav1.NewPreconditionDeleteOptions(string(pod.UID)),
	}
	eviction.APIVersion, eviction.Kind = policyv1.SchemeGroupVersion.String(), "Eviction"
	request := c.API.RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction")
	if dryRun {
		// Admission webhooks learn of a dry run only from the query.
		request.Param("dryRun", metav1.DryRunAll)
		eviction.DeleteOptions.DryRun = []string{metav1.DryRunAll}
	}
	return request.SetHeader("Content-Type", "application/json").Body(client.Patch(eviction)).MaxRetries(0).Do(ctx).Error()
}

func (c liveCluster) Obstacle(ctx context.Context, to string, volumes []v1alpha1.Volume) (string, error) {
	return c.planner.Obstacle(ctx, to, volumes)
}

func (c liveCluster) Successors(ctx context.Context, claim *corev1.ObjectReference, node string) (ready int, unready string, err error) {
	pods, err := c.planner.Pods(ctx)
	if err != nil {
		return 0, "", err
	}
	for _, pod := range pods.Mounting(cache.Key(claim.Namespace, claim.Name)) {
		switch {
		case pod.Terminating || pod.Gated:
		case pod.Ready && pod.Node == node:
			ready++
		default:
			unready = pod.Name
		}
	}
	return ready, unready, nil
}

func (c liveCluster) SourceNode(ctx context.Context, claim *model.Claim) string {
	sources, err := c.planner.View.Sources(ctx, c.planner.Sources, []*model.Claim{claim})
	if err != nil || len(sources) == 0 {
		return ""
	}
	return sources[0].Node
}

func (c liveCluster) Node(name string) nodeStatus {
	view := c.planner.View
	status := nodeStatus{state: view.NodeState(name)}
	if node := view.Nodes.Get(name); node != nil {
		status.notReady = node.NotReady
	}
	if h := view.Heartbeat(name); h != nil {
		status.Report = h.Report
		status.heard = view.LastHeard(h)
	}
	return status
}

func (c liveCluster) Class(name string) *model.Class { return c.planner.View.Class(name) }
