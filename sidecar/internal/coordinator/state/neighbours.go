package state

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

const (
	// A node is chosen only on lists that are fresh, but ruled out on any that is kept.
	freshFor = time.Second
	keptFor  = 10 * time.Second
	// maxTermPods bounds what is read for one term, which may select every pod of the cluster.
	maxTermPods = 500
)

// A PodQuery selects running pods: those on one node, or those that a term is about.
type PodQuery struct{ node, namespace, labels string }

type podList struct {
	pods []*model.Pod
	read time.Time
}

// RunningPods reads the pods that a View leaves out. Watching them all would cost more
// than the rest of the view, and only Immediate claims and copies ever need a few.
type RunningPods struct {
	API   typedcorev1.PodsGetter
	lists loop.Map[PodQuery, podList]
	// started holds when a pod last stopped being pending on each node. An older list of the node may lack it, as the view now does.
	started loop.Map[string, time.Time]
}

// FollowRunningPods returns a RunningPods for a process that goes on using it.
func (v *View) FollowRunningPods(api typedcorev1.PodsGetter) *RunningPods {
	r := &RunningPods{API: api}
	v.Pods.OnChange(func(old, current *model.Pod) {
		if current == nil && old.Node != "" {
			r.started.Set(old.Node, time.Now())
		}
	})
	return r
}

// Stale returns what has to be read before the pods can be judged on node.
func (r *RunningPods) Stale(pods []*model.Pod, node string, since time.Time) (stale []PodQuery) {
	queries := sets.New[PodQuery]()
	for _, pod := range pods {
		if pod.Node != "" {
			continue
		}
		queries.Insert(PodQuery{node: node})
		for _, term := range slices.Concat(pod.AntiAffinity, pod.Spread, pod.PodAffinity) {
			queries.Insert(PodQuery{namespace: term.Namespace, labels: term.Selector.String()})
		}
	}
	for query := range queries {
		started, _ := r.started.Get(query.node)
		if list, _ := r.lists.Get(query); list.read.Before(since.Add(-freshFor)) || list.read.Before(started) {
			stale = append(stale, query)
		}
	}
	return stale
}

// Read brings lists up to date.
func (r *RunningPods) Read(ctx context.Context, queries []PodQuery) error {
	for _, query := range queries {
		options := metav1.ListOptions{LabelSelector: query.labels, Limit: maxTermPods}
		if query.node != "" { // The API server answers this from its cache, which is indexed by node.
			options = metav1.ListOptions{ResourceVersion: "0", FieldSelector: fields.OneTermEqualSelector("spec.nodeName", query.node).String()}
		}
		list := podList{read: time.Now()}
		found, err := r.API.Pods(query.namespace).List(ctx, options)
		if err != nil {
			return fmt.Errorf("list running pods: %w", err)
		}
		for i := range found.Items {
			if pod := model.RunningPodOf(&found.Items[i]); pod != nil {
				list.pods = append(list.pods, pod)
			}
		}
		r.lists.Set(query, list)
	}
	return nil
}

// known returns the pods in the lists that are kept, and forgets the others.
func (r *RunningPods) known() (pods []*model.Pod) {
	for _, query := range r.lists.Keys() {
		if list, _ := r.lists.Get(query); time.Since(list.read) < keptFor {
			pods = append(pods, list.pods...)
		} else {
			r.lists.Delete(query)
		}
	}
	return pods
}

// Neighbours returns the running pods that are known, and the pending ones that have
// a node or a volume on one. placed gives the node of a claim whose placement the view does not show yet.
func (v *View) Neighbours(running *RunningPods, placed func(*model.Claim) string) (neighbours []placement.Neighbour) {
	seen := sets.New[types.UID]()
	for _, pod := range slices.Concat(v.Pods.List(), running.known()) {
		if seen.Has(pod.UID) {
			continue
		}
		if node := v.Nodes.Get(v.destination(pod, placed)); node != nil {
			seen.Insert(pod.UID)
			neighbours = append(neighbours, placement.Neighbour{Pod: pod, Node: node})
		}
	}
	return neighbours
}

func (v *View) destination(pod *model.Pod, placed func(*model.Claim) string) string {
	if pod.Node != "" {
		return pod.Node
	}
	if node := v.Assumed.Destination(pod); node != "" {
		return node
	}
	for _, c := range v.Mounted(pod) {
		if node := cmp.Or(placed(c), v.NodeOf(c)); node != "" && v.local(c) {
			return node
		}
	}
	return ""
}

// RunningNeighbours is Neighbours for a request that only one node can serve. Pods
// that merely wait for that node are left out, or two of them would hold each other up for good.
func (v *View) RunningNeighbours(ctx context.Context, running *RunningPods, pods []*model.Pod, node string) ([]placement.Neighbour, error) {
	if err := running.Read(ctx, running.Stale(pods, node, time.Now())); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(v.Neighbours(running, NotPlaced), func(n placement.Neighbour) bool { return n.Pod.Node == "" }), nil
}

// NotPlaced is the placed function of a caller that places nothing.
func NotPlaced(*model.Claim) string { return "" }
