package inspect

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/view"
)

// An inquiry is about one claim, and a pod that mounts it if there is one.
type inquiry struct {
	*Inspector
	*snapshot
	claim *model.Claim
	pod   *corev1.Pod
}

func (q inquiry) namesOurLabels() bool {
	class := q.Class(q.claim.Class)
	return class != nil && !class.Immediate() && class.Guarded()
}

func (q inquiry) pending(ctx context.Context) (Explanation, error) {
	if e, found := q.beforePlacement(); found {
		return e, nil
	}
	c := q.claim
	claims, pods, among := q.company()
	sources, err := q.Sources(ctx, q.sources, claims)
	if err != nil {
		return stuck("SourceNotReady", "Wait for the source, or create the claim again with another.", "Claim %s is waiting for %v.", c.Name, err), nil
	}
	request := q.Request(claims, pods, sources)
	request.Among = among
	chosen, verdicts, err := q.judge(ctx, request)
	if err != nil {
		return Explanation{}, err
	}
	e, err := q.afterPlacement(ctx, request, chosen, verdicts)
	e.Nodes = verdictsOf(verdicts)
	return e, err
}

// beforePlacement finds the causes that no choice of node could mend.
func (q inquiry) beforePlacement() (e Explanation, found bool) {
	c, class := q.claim, q.Class(q.claim.Class)
	switch {
	case c.Terminating:
		return stuck("Terminating", "Delete the pods that mount it.", "Claim %s is being deleted, and gets no volume.", c.Name), true
	case class == nil:
		return notOurs(c), true
	case c.Unclear:
		return stuck("InvalidAnnotation", "Correct the annotation.", "Claim %s waits because its %s.", c.Name, strings.Join(c.Problems, ", and its ")), true
	case c.EveryNode && class.EveryNodeRefusal(c) != "":
		return stuck("EveryNodeRefused", class.EveryNodeRefusal(c), "Claim %s asks for a volume on every node, which is refused.", c.Name), true
	case c.Populated:
		return Explanation{Reason: "WaitingForPopulator", Cause: fmt.Sprintf("Claim %s gets its volume from a populator.", c.Name),
			Advice: "If that takes long, explain the populator's own claim."}, true
	case class.Immediate() || c.Selected != "":
	case q.pod == nil:
		return fine("WaitingForPod", "Claim %s waits for a pod that mounts it, as class %s is WaitForFirstConsumer.", c.Name, c.Class), true
	case q.pod.Spec.NodeName != "":
		return stuck("PodHasNodeName", fmt.Sprintf("Replace nodeName with a nodeSelector, or annotate the claim with %s=%s.", names.SelectedNode, q.pod.Spec.NodeName),
			"Pod %s sets nodeName, so it bypasses the scheduler, and nothing selects a node for claim %s.", q.pod.Name, c.Name), true
	}
	if q.needsCoordinator() {
		return stuck("NoCoordinator", startCoordinator, "Driver %s has no coordinator, so claim %s reaches no node.", q.Driver, c.Name), true
	}
	return Explanation{}, false
}

// company returns the claims and pods that must share the claim's node, and the nodes that it is tied to.
func (q inquiry) company() (claims []*model.Claim, pods []*model.Pod, among []string) {
	c := q.claim
	if q.Immediate(c) && c.Selected == "" && !c.EveryNode {
		batch := q.Batch(c, func(*model.Claim) string { return "" })
		return batch.Unplaced, batch.Pods, batch.Among
	}
	if q.pod == nil || c.EveryNode {
		return []*model.Claim{c}, nil, nil
	}
	pod := model.PodOf(q.pod)
	return q.Mates(c, pod), []*model.Pod{pod}, nil
}

// judge gives every node's verdict. Where only one node can serve, it also
// looks at what runs there, as the coordinator does before a move.
func (q inquiry) judge(ctx context.Context, request placement.Request) (chosen string, verdicts []placement.Verdict, err error) {
	var candidates []placement.Candidate
	for _, node := range q.sortedNodes() {
		candidates = append(candidates, q.Candidate(node))
	}
	chosen, verdicts = placement.Choose(request, candidates)
	if chosen == "" || len(request.Sources)+len(request.Volumes) == 0 || len(request.Pods) == 0 || q.pod == nil || q.pod.Spec.NodeName != "" {
		return chosen, verdicts, nil
	}
	for i, v := range verdicts {
		if v.Obstacle != placement.None {
			continue
		}
		why, err := view.Crowded(ctx, q.client.CoreV1(), request.Pods[0], v.Node)
		if err != nil || why == "" {
			return v.Node, verdicts, err
		}
		verdicts[i] = placement.Verdict{Node: v.Node, Obstacle: placement.Crowd, Subject: why}
	}
	return "", verdicts, nil
}

func verdictOn(verdicts []placement.Verdict, node string) string {
	if i := slices.IndexFunc(verdicts, func(v placement.Verdict) bool { return v.Node == node }); i >= 0 {
		return verdicts[i].String()
	}
	return string(placement.NoNode)
}

func (q inquiry) afterPlacement(ctx context.Context, request placement.Request, chosen string, verdicts []placement.Verdict) (Explanation, error) {
	c, class := q.claim, q.Class(q.claim.Class)
	service := q.Service(c.Selected)
	switch {
	case chosen == "" && len(request.Sources) > 0 && request.Sources[0].Node != c.Selected:
		source := request.Sources[0]
		return stuck("SourceUnreachable", fmt.Sprintf("Let the pod run on that node or, if the driver copies between nodes, annotate the class with %s=any.", names.SourcePlacement),
			"Claim %s can only be copied from %s on node %s, which cannot be used: %s.", c.Name, source.Source, source.Node, verdictOn(verdicts, source.Node)), nil
	case c.Selected != "" && service == placement.Foreign:
		return fine("OtherProvisioner", "Claim %s is selected for node %s, which another provisioner serves.", c.Name, c.Selected), nil
	case c.BlankSelection, c.Selected != "" && service != placement.Serving && !c.EveryNode:
		advice := "It is released after the rescue grace; to keep it there, start the driver on that node."
		if !class.Guarded() {
			advice += " To keep the scheduler from such nodes, " + class.GuardAdvice() + "."
		}
		return stuck("SelectedNodeUnserved", advice, "Claim %s is selected for node %q, which cannot answer: %s.", c.Name, c.Selected, service), nil
	case chosen == "" && c.Selected == "":
		return stuck("NoNodeFits", "Free or add space, add a node, ask for less, or lift what rules the nodes out.",
			"%s", placement.Summary(request, verdicts)), nil
	}

	failure, err := q.lastWarning(ctx, names.ProvisioningFailed, names.CopyFailed)
	switch {
	case err != nil:
		return Explanation{}, err
	case failure != "":
		return stuck("ProvisioningFailed", "Mend what the message names. The claim is retried by itself.", "The last attempt at claim %s failed: %s", c.Name, failure), nil
	case c.Selected != "":
		return fine("Provisioning", "Node %s is making the volume of claim %s.", c.Selected, c.Name), nil
	case class.Immediate():
		return fine("Provisioning", "Claim %s fits on node %s, and is about to be placed.", c.Name, chosen), nil
	}
	return stuck("NotScheduled", "See what the scheduler says. If the class names our labels, check that the nodes have them.",
		"Claim %s would fit on node %s, but the scheduler has not selected a node for pod %s.%s", c.Name, chosen, q.pod.Name, schedulerSays(q.pod)), nil
}

// lastWarning returns the message of the claim's latest event with one of the reasons, or "".
func (q inquiry) lastWarning(ctx context.Context, reasons ...names.Reason) (string, error) {
	about := fields.Set{"involvedObject.uid": string(q.claim.UID), "type": corev1.EventTypeWarning}
	list, err := q.client.CoreV1().Events(q.claim.Namespace).List(ctx, metav1.ListOptions{FieldSelector: fields.SelectorFromSet(about).String()})
	if err != nil {
		return "", fmt.Errorf("list events: %w", err)
	}
	var last corev1.Event
	for _, event := range list.Items {
		if slices.Contains(reasons, names.Reason(event.Reason)) && !event.LastTimestamp.Before(&last.LastTimestamp) {
			last = event
		}
	}
	return last.Message, nil
}

func verdictsOf(verdicts []placement.Verdict) []NodeVerdict {
	all := make([]NodeVerdict, len(verdicts))
	for i, v := range verdicts {
		all[i] = NodeVerdict{Node: v.Node, Fits: v.Obstacle == placement.None, Obstacle: string(v.Obstacle), Detail: v.String()}
	}
	return all
}
