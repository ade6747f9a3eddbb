package move

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// liveCluster is the cluster of a coordinator.
type liveCluster struct {
	client.Live
	options Options
}

func (c liveCluster) Users(ctx context.Context, v *Volume) ([]*corev1.Pod, error) {
	pods, err := c.list(ctx, v.Claim.Namespace, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", v.From).String()})
	return slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return !model.Mounts(pod, v.Claim.Name) }), err
}

func (c liveCluster) Movers(ctx context.Context, move string) ([]*corev1.Pod, error) {
	return c.list(ctx, c.options.Namespace, metav1.ListOptions{LabelSelector: labels.Set{names.MovedBy: move}.String()})
}

func (c liveCluster) list(ctx context.Context, namespace string, options metav1.ListOptions) (pods []*corev1.Pod, err error) {
	list, err := c.API.Pods(namespace).List(ctx, options)
	if err != nil {
		return nil, fmt.Errorf("list pods: %w", err)
	}
	for i := range list.Items {
		pods = append(pods, &list.Items[i])
	}
	return pods, nil
}

// Evict does not let the client wait out a refusal, which would hold a worker.
func (c liveCluster) Evict(ctx context.Context, pod *corev1.Pod, dryRun bool) error {
	eviction := &policyv1.Eviction{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}, DeleteOptions: metav1.NewPreconditionDeleteOptions(string(pod.UID)),
	}
	eviction.APIVersion, eviction.Kind = policyv1.SchemeGroupVersion.String(), "Eviction"
	if dryRun {
		eviction.DeleteOptions.DryRun = []string{metav1.DryRunAll}
	}
	return c.API.RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").
		SetHeader("Content-Type", "application/json").Body(client.Patch(eviction)).MaxRetries(0).Do(ctx).Error()
}

// Progress reads a sender's log, as a mover has no access to the API. A log that cannot be read shows none.
func (c liveCluster) Progress(ctx context.Context, sender *corev1.Pod) mover.Progress {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	log, _ := c.API.Pods(sender.Namespace).GetLogs(sender.Name, &corev1.PodLogOptions{TailLines: new(int64(5)), LimitBytes: new(int64(16 << 10))}).DoRaw(ctx)
	return mover.LastProgress(log)
}

func (c liveCluster) Obstacle(ctx context.Context, r *Record) (string, error) {
	return (&Planner{View: c.options.View, Sources: c.options.Sources}).obstacle(ctx, r)
}

func (c liveCluster) Node(name string) (_ placement.NodeState, lastHeard time.Time) {
	if h := c.options.View.Heartbeat(name); h != nil {
		lastHeard = c.options.View.LastHeard(h)
	}
	return c.options.View.NodeState(name), lastHeard
}
