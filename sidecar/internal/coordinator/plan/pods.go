package plan

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Pod is one that has not ended.
type Pod struct {
	*model.Pod
	// Successor is the pod as it would be made again. It is nil for one that mounts no claim.
	Successor *model.Pod
	// Controller is empty for a pod that has none.
	Controller metav1.OwnerReference
	Ready      bool
	// Absent pods are only what a template would make.
	Absent bool
}

func podOf(object *corev1.Pod) *Pod {
	if object.Status.Phase == corev1.PodSucceeded || object.Status.Phase == corev1.PodFailed {
		return nil
	}
	if object.Labels[names.IdleLabel] == names.Placeholder {
		return nil // It makes way for the pod that it stands for.
	}
	pod := &Pod{Pod: model.AnyPodOf(object), Ready: model.PodReady(object)}
	if len(pod.Claims) > 0 {
		pod.Successor = model.SuccessorOf(object)
		pod.Controller = ptr.Deref(metav1.GetControllerOf(object), metav1.OwnerReference{})
	}
	return pod
}

// Pods are all of a cluster's. Any of them may bear on where the scheduler can put another.
type Pods struct {
	*cache.Cache[Pod]
	byClaim, byNode *cache.Index[Pod]
}

// NewPods returns an empty cache.
func NewPods(api typedcorev1.PodsGetter) *Pods {
	all := cache.New(api.Pods(metav1.NamespaceAll), cache.Selector{Fields: "status.phase!=Succeeded,status.phase!=Failed"}, podOf)
	return &Pods{
		Cache:   all,
		byClaim: all.Index(func(pod *Pod) []string { return pod.ClaimKeys() }),
		byNode:  all.IndexBy(func(pod *Pod) string { return state.When(len(pod.Claims) > 0, pod.Node) }),
	}
}

// Mounting returns the pods of a claim's key, by name.
func (p *Pods) Mounting(claim string) []*Pod {
	pods := p.byClaim.Get(claim)
	slices.SortFunc(pods, func(a, b *Pod) int { return cmp.Compare(a.Name, b.Name) })
	return pods
}

func (p *Pods) withClaimsOn(node string) []*Pod { return p.byNode.Get(node) }

const (
	// censusLasts is how long after the last question a Census goes on watching.
	censusLasts = 2 * time.Minute
	// censusWait is how long a question waits for the first list. A move whose pod is down must not hang on it.
	censusWait = 10 * time.Second
)

// A Census watches all pods, but only while moves ask for them: they take more memory than all the rest of a coordinator.
type Census struct {
	api    typedcorev1.PodsGetter
	wanted chan *Pods

	mu    sync.Mutex
	pods  *Pods
	asked time.Time
}

// NewCensus returns a census that watches nothing yet.
func NewCensus(api typedcorev1.PodsGetter) *Census {
	return &Census{api: api, wanted: make(chan *Pods, 1)}
}

// Pods returns the pods once they have been listed.
func (c *Census) Pods(ctx context.Context) (*Pods, error) {
	c.mu.Lock()
	c.asked = time.Now()
	if c.pods == nil {
		c.pods = NewPods(c.api)
		c.wanted <- c.pods
	}
	pods := c.pods
	c.mu.Unlock()

	select {
	case <-pods.Synced():
		return pods, nil
	case <-time.After(censusWait):
		return nil, errors.New("the cluster's pods have not been listed yet")
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Run serves until ctx ends.
func (c *Census) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case pods := <-c.wanted:
			watching, stop := context.WithCancel(ctx)
			loop.All(watching, pods.Run, func(ctx context.Context) {
				defer stop()
				for needed := true; needed; {
					needed = loop.Pause(ctx, censusLasts) && !c.dropIfIdle()
				}
			})
		}
	}
}

func (c *Census) dropIfIdle() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.asked) < censusLasts {
		return false
	}
	c.pods = nil
	return true
}
