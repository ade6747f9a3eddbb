// Package eviction is the webhook that keeps a workload running while the drain of its node is held,
// and so learns that a drain has begun. It fails open, and no data depends on it.
package eviction

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/idle"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kept"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// retryWindow is how long after a move a drainer may still be asking for the pod that has gone.
	retryWindow = 30 * time.Second
	maxReview   = 1 << 20
)

// Options are a Judge's dependencies.
type Options struct {
	View  *state.View
	Idle  *idle.Pods
	Nodes typedcorev1.NodeInterface
	// Watch serves long-lived watches.
	Watch typedcorev1.PodsGetter
}

// A Judge answers evictions from its caches.
type Judge struct {
	Options
	// pods holds those that mount claims. It is filled only once some node is held.
	pods    *cache.Cache[pod]
	needed  chan struct{}
	marking *loop.Loop[string]
	// drained holds when each node last had an eviction refused.
	drained loop.Map[string, time.Time]
}

type pod struct {
	node   string
	claims []string
	// irreplaceable pods may be such that a move leaves it to someone else to end them.
	irreplaceable bool
}

func podOf(object *corev1.Pod) *pod {
	claims := model.ClaimKeysOf(object)
	if len(claims) == 0 {
		return nil
	}
	owner := metav1.GetControllerOfNoCopy(object)
	return &pod{node: object.Spec.NodeName, claims: claims, irreplaceable: owner == nil || owner.Kind == "Job" || owner.Kind == "VirtualMachineInstance"}
}

// New returns a judge that follows o.View and o.Idle.
func New(o Options) *Judge {
	j := &Judge{Options: o, needed: make(chan struct{})}
	j.pods = cache.New(o.Watch.Pods(metav1.NamespaceAll), cache.Selector{Fields: "status.phase!=Succeeded,status.phase!=Failed"}, podOf)
	j.marking = loop.New(j.markDraining, loop.Options{})
	need := sync.OnceFunc(func() { close(j.needed) })
	o.Idle.All.OnEach(func(*model.IdlePod) { need() })
	return j
}

// Run keeps the judge's caches until ctx ends.
func (j *Judge) Run(ctx context.Context) {
	loop.All(ctx, j.marking.Run, func(ctx context.Context) {
		select {
		case <-j.needed:
			j.pods.Run(ctx)
		case <-ctx.Done():
		}
	})
}

// markDraining tells the coordinator, which may be another process, and its successors.
func (j *Judge) markDraining(ctx context.Context, name string) (time.Duration, error) {
	node := j.View.Nodes.Get(name)
	if node == nil || node.Drain.Condemned || node.Drain.Evicting {
		return 0, nil
	}
	mark := client.Fields{"annotations": client.Fields{names.Draining: time.Now().UTC().Format(time.RFC3339)}}
	return 0, client.Failure(client.Merge(ctx, j.Nodes, name, client.Fields{"metadata": mark}), "annotate node "+name)
}

// Handler answers AdmissionReviews. current returns nil while the process has no caches, and every eviction then passes.
func Handler(current func() *Judge) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxReview)).Decode(&review); err != nil || review.Request == nil {
			http.Error(w, "want an AdmissionReview with a request", http.StatusBadRequest)
			return
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID}
		if j := current(); j != nil {
			review.Response.Result = j.judge(r.Context(), review.Request)
		}
		review.Response.Allowed = review.Response.Result == nil
		review.Request = nil
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(review) // The API server has gone.
	})
}

// judge returns a refusal, or nil.
func (j *Judge) judge(ctx context.Context, request *admissionv1.AdmissionRequest) *metav1.Status {
	var eviction policyv1.Eviction
	if json.Unmarshal(request.Object.Raw, &eviction) != nil || eviction.Labels[names.ManagedByLabel] == names.Manager {
		return nil
	}
	options := ptr.Deref(eviction.DeleteOptions, metav1.DeleteOptions{})
	key := cache.Key(request.Namespace, request.Name)
	if node, what := j.stake(key); node != "" && j.closed(ctx, node) {
		if dryRun := ptr.Deref(request.DryRun, false) || len(options.DryRun) > 0; !dryRun {
			j.drained.Set(node, time.Now())
			j.marking.Add(node)
		}
		return refusal(http.StatusTooManyRequests, metav1.StatusReasonTooManyRequests,
			"the drain of node %s is held for %s. See: csi-node-provisioner explain node/%s", node, what, node)
	}
	if options.Preconditions == nil && j.isSuccessor(key) {
		return refusal(http.StatusNotFound, metav1.StatusReasonNotFound, "the pod has left the node that is being drained, and this is its successor")
	}
	return nil
}

func refusal(code int32, reason metav1.StatusReason, format string, args ...any) *metav1.Status {
	return &metav1.Status{Status: metav1.StatusFailure, Code: code, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// stake returns the node on which a pod should stay for as long as that is held, and why. It returns "" for any other pod.
func (j *Judge) stake(key string) (node, what string) {
	if blocker := j.Idle.All.Get(key); blocker != nil && blocker.Role == names.Blocker {
		return blocker.Node, "its data"
	}
	p := j.pods.Get(key)
	if p == nil {
		return "", ""
	}
	host := j.View.Nodes.Get(p.node)
	if host == nil || host.Drain.Allowed || j.Idle.Blocker(p.node) == nil {
		return "", ""
	}
	for _, claim := range p.claims {
		v, ours := j.volumeOf(claim)
		if !ours || v.OnDrain(host) == model.DrainStays {
			continue
		}
		// The copy is ready, and the drainer is the someone else.
		if move := v.Claim.Move().Status; p.irreplaceable && move.Phase == v1alpha1.Evicting && move.Actor != "" {
			return "", ""
		}
		return p.node, "the volume of claim " + claim
	}
	return "", ""
}

func (j *Judge) volumeOf(claim string) (v kept.Volume, ours bool) {
	c := j.View.Claims.Get(claim)
	if c == nil {
		return v, false
	}
	pv := j.View.Volumes.Get(c.Volume)
	if pv == nil || pv.Driver != j.View.Driver {
		return v, false
	}
	return kept.Volume{Volume: pv, Claim: c, Class: j.View.Class(pv.Class)}, true
}

// closed tells a drain from an eviction for another reason, such as a pod's resize.
// A drain evicts right after its cordon, so a node that seems open is read live.
func (j *Judge) closed(ctx context.Context, name string) bool {
	if node := j.View.Nodes.Get(name); node != nil && node.Closed() {
		return true
	}
	node, err := j.Nodes.Get(ctx, name, metav1.GetOptions{})
	return err == nil && model.NodeOf(node).Closed()
}

// isSuccessor reports whether a pod is new because its volume is being moved, or just was, while a drain is going on.
// kubectl drain repeats an eviction by name, and would stop the workload a second time, on its new node.
func (j *Judge) isSuccessor(key string) bool {
	p := j.pods.Get(key)
	if p == nil || !j.draining() {
		return false
	}
	if host := j.View.Nodes.Get(p.node); host != nil && host.Closed() {
		return false
	}
	return slices.ContainsFunc(p.claims, func(claim string) bool {
		v, ours := j.volumeOf(claim)
		return ours && (v.Fenced || time.Since(v.RemadeAt()) < retryWindow)
	})
}

func (j *Judge) draining() bool {
	for node, last := range j.drained.Clone() {
		if time.Since(last) < retryWindow {
			return true
		}
		j.drained.Delete(node)
	}
	return j.View.AnyLeaving()
}
