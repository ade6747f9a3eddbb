package inspect

import (
	"context"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// An Explanation says why a pod or claim is as it is.
type Explanation struct {
	// Object is "KIND/NAME", such as "pvc/data".
	Object    string `json:"object"`
	Namespace string `json:"namespace"`
	// Reason names the state for programs. docs/troubleshooting.md lists the values.
	Reason string `json:"reason"`
	// Stuck is true unless the object is served, or is about to be.
	Stuck  bool          `json:"stuck"`
	Cause  string        `json:"cause"`
	Advice string        `json:"advice,omitempty"`
	Nodes  []NodeVerdict `json:"nodes,omitempty"`
	// Unread says what could have told more, and was not read.
	Unread []string `json:"unread,omitempty"`
	// Items explain the pods of a StatefulSet or Deployment, and the claims and pods that wait for a node.
	Items []Explanation `json:"items,omitempty"`
}

// A NodeVerdict says whether a node could serve, and why not.
type NodeVerdict struct {
	Node     string `json:"node"`
	Fits     bool   `json:"fits"`
	Obstacle string `json:"obstacle,omitempty"`
	Detail   string `json:"detail"`
}

func explanationOf(kind, namespace, name string, f diagnosis.Finding) Explanation {
	e := Explanation{Object: kind + "/" + name, Namespace: namespace, Reason: string(f.Reason), Stuck: f.Stuck(), Cause: f.Cause, Advice: f.Advice}
	for _, v := range f.Nodes {
		e.Nodes = append(e.Nodes, NodeVerdict{Node: v.Node, Fits: v.Reason == placement.None, Obstacle: string(v.Reason), Detail: v.String()})
	}
	return e
}

// explanation is explanationOf with what the inquiry could not read.
func (q *inquiry) explanation(kind, namespace, name string, f diagnosis.Finding) Explanation {
	e := explanationOf(kind, namespace, name, f)
	e.Unread = slices.Compact(slices.Sorted(slices.Values(q.unread)))
	return e
}

// ExplainClaim explains a PersistentVolumeClaim.
func (i *Inspector) ExplainClaim(ctx context.Context, namespace, name string) (Explanation, error) {
	q := i.inquire()
	f, err := q.claimByKey(ctx, namespace+"/"+name)
	return q.explanation("pvc", namespace, name, f), err
}

func (q *inquiry) claimByKey(ctx context.Context, key string) (diagnosis.Finding, error) {
	namespace, name, _ := strings.Cut(key, "/")
	pvc, err := q.api().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return diagnosis.Finding{}, err
	}
	user, err := q.userOf(ctx, pvc)
	if err != nil {
		return diagnosis.Finding{}, err
	}
	c, err := q.caseOf(ctx, pvc, user)
	if err != nil {
		return diagnosis.Finding{}, err
	}
	return c.Finding(), nil
}

// ExplainPod explains what a pod's volumes mean for it.
func (i *Inspector) ExplainPod(ctx context.Context, namespace, name string) (Explanation, error) {
	q := i.inquire()
	f, err := q.podByName(ctx, namespace, name)
	return q.explanation("pod", namespace, name, f), err
}

func (q *inquiry) podByName(ctx context.Context, namespace, name string) (diagnosis.Finding, error) {
	pod, err := q.api().Pods(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return diagnosis.Finding{}, err
	}
	return q.pod(ctx, pod)
}
