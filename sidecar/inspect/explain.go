package inspect

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// An Explanation says why a pod or claim is as it is.
type Explanation struct {
	// Object is "KIND/NAME", such as "pvc/data".
	Object    string `json:"object"`
	Namespace string `json:"namespace"`
	// Reason names the state for programs. docs/operations.md lists the values.
	Reason string `json:"reason"`
	// Stuck is true unless the object is served, or is about to be.
	Stuck  bool          `json:"stuck"`
	Cause  string        `json:"cause"`
	Advice string        `json:"advice,omitempty"`
	Nodes  []NodeVerdict `json:"nodes,omitempty"`
	// Items explain the pods of a StatefulSet or Deployment, and the claims that wait for a node.
	Items []Explanation `json:"items,omitempty"`
}

// A NodeVerdict says whether a node could serve, and why not.
type NodeVerdict struct {
	Node     string `json:"node"`
	Fits     bool   `json:"fits"`
	Obstacle string `json:"obstacle,omitempty"`
	Detail   string `json:"detail"`
}

func fine(reason, format string, args ...any) Explanation {
	return Explanation{Reason: reason, Cause: fmt.Sprintf(format, args...)}
}

func stuck(reason, advice, format string, args ...any) Explanation {
	return Explanation{Reason: reason, Stuck: true, Advice: advice, Cause: fmt.Sprintf(format, args...)}
}

// ExplainClaim explains a PersistentVolumeClaim.
func (i *Inspector) ExplainClaim(ctx context.Context, namespace, name string) (Explanation, error) {
	return i.explainNamedClaim(ctx, namespace, name, map[string]*clusterState{})
}

func (i *Inspector) explainNamedClaim(ctx context.Context, namespace, name string, loaded map[string]*clusterState) (Explanation, error) {
	pvc, err := i.cluster.API.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return Explanation{}, err
	}
	pods, err := i.cluster.API.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return Explanation{}, fmt.Errorf("list pods: %w", err)
	}
	var user *corev1.Pod
	for n := range pods.Items {
		if pod := model.PodOf(&pods.Items[n]); pod != nil && slices.Contains(pod.Claims, name) && (user == nil || user.Spec.NodeName != "") {
			user = &pods.Items[n]
		}
	}
	e, err := i.explainClaim(ctx, pvc, user, loaded)
	e.Object, e.Namespace = "pvc/"+name, namespace
	if problems := model.ClaimOf(pvc).Problems; len(problems) > 0 && e.Reason != "InvalidAnnotation" {
		e.Cause += " Its " + strings.Join(problems, ". Its ") + "."
	}
	return e, err
}

// ExplainPod explains what a pod's volumes mean for it.
func (i *Inspector) ExplainPod(ctx context.Context, namespace, name string) (Explanation, error) {
	pod, err := i.cluster.API.CoreV1().Pods(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return Explanation{}, err
	}
	e, err := i.explainPod(ctx, pod, map[string]*clusterState{})
	e.Object, e.Namespace = "pod/"+name, namespace
	return e, err
}

func (i *Inspector) explainPod(ctx context.Context, object *corev1.Pod, loaded map[string]*clusterState) (Explanation, error) {
	pod := model.PodOf(object)
	if pod == nil {
		return fine("NoClaims", "The pod mounts no claim, or has ended."), nil
	}
	var waiting *Explanation
	for _, name := range pod.Claims {
		pvc, err := i.cluster.API.CoreV1().PersistentVolumeClaims(pod.Namespace).Get(ctx, name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return stuck("ClaimMissing", "Create the claim or, if a controller makes it, delete the pod.", "Claim %s does not exist.", name), nil
		} else if err != nil {
			return Explanation{}, err
		}
		e, err := i.explainClaim(ctx, pvc, object, loaded)
		if err != nil || e.Stuck {
			return e, err
		}
		if pvc.Status.Phase != corev1.ClaimBound && waiting == nil {
			waiting = &e
		}
	}
	switch {
	case waiting != nil:
		return *waiting, nil
	case object.Spec.NodeName != "":
		return fine("Bound", "The pod is on node %s, and its claims are bound.", object.Spec.NodeName), nil
	}
	return fine("Bound", "The pod's claims are bound, and do not keep it from running.%s", schedulerSays(object)), nil
}

func schedulerSays(pod *corev1.Pod) string {
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Message != "" {
			return " The scheduler says: " + c.Message
		}
	}
	return ""
}

// explainClaim explains a claim in the light of a pod that mounts it, which may be nil.
func (i *Inspector) explainClaim(ctx context.Context, pvc *corev1.PersistentVolumeClaim, pod *corev1.Pod, loaded map[string]*clusterState) (Explanation, error) {
	c := model.ClaimOf(pvc)
	q := inquiry{Inspector: i, object: pvc, claim: c, pod: pod}
	if c.Terminating && c.Volume == "" {
		return q.terminating(), nil
	}
	// A lost volume is worse news than a move that is not under way, so bound says that first.
	atRest := c.Bound && !c.Move().Status.Phase.UnderWay()
	if e, found := q.moving(); found && !atRest {
		return e, nil
	}
	if c.Volume != "" && !c.Bound {
		return q.unbound(ctx)
	}
	driver, err := i.cluster.DriverOf(ctx, c)
	switch {
	case err != nil:
		return Explanation{}, err
	case c.Volume == "" && c.Class == "":
		return stuck("ClassMissing", "Create the claim again with a storageClassName, or create a PV without a class that suits it.",
			"Claim %s names no class, so no volume is made for it.", c.Name), nil
	case driver == "" && c.Volume == "":
		return stuck("ClassMissing", "Create the class, or create the claim again with one that exists.",
			"Claim %s names the class %q, which does not exist.", c.Name, c.Class), nil
	case driver == "" || len(validation.IsValidLabelValue(driver)) > 0:
		return notOurs(c), nil
	}
	if loaded[driver] == nil {
		if loaded[driver], err = i.load(ctx, driver); err != nil {
			return Explanation{}, err
		}
	}
	s := loaded[driver]
	if fresh := s.Claims.Get(c.Key()); fresh != nil && (fresh.Volume == "" || fresh.Bound) {
		c = fresh
	}
	q.clusterState, q.claim = s, c
	switch {
	case len(s.Heartbeats.List()) == 0 && s.Coordinator.Holder == "" && s.VolumesAt.Count(s.placeOf(c)) == 0 && !q.namesOurLabels():
		return notOurs(c), nil
	case c.Volume != "":
		return q.bound(ctx)
	}
	return q.pending(ctx)
}

func (s *clusterState) placeOf(c *model.Claim) string {
	if pv := s.Volumes.Get(c.Volume); pv != nil && pv.Route != "" {
		return s.Origin(pv)
	}
	return ""
}

func notOurs(c *model.Claim) Explanation {
	if c.Volume != "" {
		return fine("Bound", "Claim %s is bound to volume %s.", c.Name, c.Volume)
	}
	return stuck("NoSidecar", "If the driver should have this sidecar, check that its pods are running; otherwise see the claim's events.",
		"Claim %s is pending, and no node runs csi-node-provisioner for the driver of class %s.", c.Name, c.Class)
}
