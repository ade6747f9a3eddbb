package chaos

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	blockers = "status." + domain + "/idle=blocker"
	// drainTimeout ends a drain whose volumes cannot leave, such as for a clone that never binds.
	drainTimeout = 30 * time.Second
)

// A drain does what kubectl drain does, to the blocker and to the pods whose volumes follow them.
type drain struct {
	node *node
	// name is the node's when the drain began, and claims are those that had their data there.
	name   string
	claims []*claim
	began  time.Time
}

// startDrain picks a node whose blocker runs, as nothing is promised for another.
func (w *world) startDrain() {
	n := pick(w.workDice, w.nodes)
	here := slices.DeleteFunc(slices.Clone(w.claims), func(c *claim) bool { return c.class != followingClass || c.deleted || c.written[n] == "" })
	running := slices.ContainsFunc(w.podsOn(n.name, blockers), func(pod corev1.Pod) bool {
		return pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil
	})
	if w.drain != nil || len(here) == 0 || !running {
		return
	}
	w.note("drain %s", n.name)
	w.drain = &drain{node: n, name: n.name, claims: here, began: time.Now()}
	w.cordon(n.name, true)
}

// tendDrain evicts once more, and ends the drain if the blocker is gone.
func (w *world) tendDrain() {
	d := w.drain
	switch {
	case d == nil:
	case slices.Contains(w.goneNames, d.name), time.Since(d.began) > drainTimeout:
		w.endDrain("given up")
	case len(w.podsOn(d.name, blockers)) == 0:
		for _, c := range d.claims {
			if !c.deleted && c.written[d.node] != "" && w.stillOn(c, d.node) {
				w.fail("in a drain", []problem{{c, "is on " + d.name + ", whose drain has passed"}})
			}
		}
		w.endDrain("passed")
	default:
		for _, pod := range slices.Concat(w.podsOn(d.name, blockers), w.podsOn(d.name, classLabel+"="+followingClass.name)) {
			eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, DeleteOptions: &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}}
			// EvictV1 would sit out the Retry-After of a refusal.
			w.api.RESTClient().Post().Namespace(w.name).Resource("pods").Name(pod.Name).SubResource("eviction").MaxRetries(0).Body(eviction).Do(w.t.Context())
		}
	}
}

// stillOn reads the PV anew, as the move may have ended since the claim was last looked at.
func (w *world) stillOn(c *claim, n *node) bool {
	pv := w.listPVs()[c.volume]
	return pv == nil || slices.Contains(w.homes(pv), n)
}

func (w *world) endDrain(outcome string) {
	w.note("the drain of %s is %s", w.drain.name, outcome)
	w.drains.add(outcome, 1)
	w.cordon(w.drain.name, false)
	w.drain = nil
}

func (w *world) cordon(node string, on bool) {
	w.insist("cordon "+node, func(ctx context.Context) error {
		_, err := w.api.Nodes().Patch(ctx, node, types.MergePatchType, fmt.Appendf(nil, `{"spec":{"unschedulable":%t}}`, on), metav1.PatchOptions{})
		return unlessGone(err)
	})
}

func (w *world) podsOn(node, labels string) []corev1.Pod {
	var pods *corev1.PodList
	w.insist("list pods", func(ctx context.Context) (err error) {
		pods, err = w.api.Pods(w.name).List(ctx, metav1.ListOptions{LabelSelector: labels, FieldSelector: "spec.nodeName=" + node})
		return err
	})
	return pods.Items
}
