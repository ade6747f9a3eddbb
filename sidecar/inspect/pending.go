package inspect

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// An inquiry is about one claim, and a pod that mounts it if there is one.
type inquiry struct {
	*Inspector
	*clusterState
	object *corev1.PersistentVolumeClaim
	claim  *model.Claim
	pod    *corev1.Pod
}

func (q inquiry) namesOurLabels() bool {
	class := q.Class(q.claim.Class)
	return class != nil && !class.Immediate() && class.Guarded()
}

func (q inquiry) pending(ctx context.Context) (Explanation, error) {
	c := q.claim
	hold, err := q.HoldOn(ctx, c)
	if err != nil {
		return Explanation{}, err
	}
	if hold != nil && q.Coordinator.Live {
		return stuck(string(names.WaitingForOldVolume), hold.Advice, "Claim %s gets no new volume, and waits for %s.", c.Name, hold.For), nil
	}
	if e, found := q.beforePlacement(); found {
		return e, nil
	}
	claims, pods := q.colocated()
	sources, err := q.Sources(ctx, q.cluster.Sources, claims)
	if err != nil {
		return stuck("SourceNotReady", "Wait for the source, or create the claim again with another.", "Claim %s is waiting for %v.", c.Name, err), nil
	}
	choice := state.Choice{Request: q.Request(claims, pods, sources)}
	if q.unplaced() {
		with := state.Chooser{
			Sources: sources, Running: &state.RunningPods{API: q.cluster.API.CoreV1()},
			Placed: state.NotPlaced, Assumed: func(string) placement.Assumed { return placement.Assumed{} },
		}
		choice, err = state.ChooseChecked(ctx, with.Running, func(check func(state.Choice) bool) state.Choice {
			choice := q.Choose(c, with)
			check(choice)
			return choice
		})
	} else {
		choice.Node, choice.Statuses, err = q.filterNodes(ctx, choice.Request)
	}
	if err != nil {
		return Explanation{}, err
	}
	e, err := q.afterPlacement(ctx, choice.Request, choice.Node, choice.Statuses)
	e.Nodes = verdictsOf(choice.Statuses)
	return e, err
}

// unplaced reports whether the claim's node is ours to choose.
func (q inquiry) unplaced() bool {
	return q.Immediate(q.claim) && q.claim.Selected == "" && !q.claim.EveryNode
}

// beforePlacement finds the causes that no choice of node could mend.
func (q inquiry) beforePlacement() (e Explanation, found bool) {
	c, class := q.claim, q.Class(q.claim.Class)
	switch {
	case c.Terminating:
		return q.terminating(), true
	case class == nil:
		return notOurs(c), true
	case c.Unclear:
		return stuck("InvalidAnnotation", "Correct the annotation.", "Claim %s waits because its %s.", c.Name, strings.Join(c.Problems, ", and its ")), true
	case c.EveryNode && class.EveryNodeRefusal(c) != "":
		return stuck("EveryNodeRefused", class.EveryNodeRefusal(c), "Claim %s asks for a volume on every node, which is refused.", c.Name), true
	case c.Unsupported != "":
		return stuck("ProvisioningFailed", "Delete the claim, and create it again as the message says.", "No node can make claim %s: %s.", c.Name, c.Unsupported), true
	case c.Populated && (class.Immediate() || q.NodeState(c.Selected) == placement.Serving || q.NodeState(c.Selected) == placement.Foreign):
		return q.populated(), true
	case class.Immediate() || c.Selected != "":
	case q.pod == nil:
		return fine("WaitingForPod", "Claim %s waits for a pod that mounts it, as class %s is WaitForFirstConsumer.", c.Name, c.Class), true
	case len(q.pod.Spec.SchedulingGates) > 0:
		return fine("WaitingForPod", "Claim %s waits for pod %s, which has the scheduling gate %s.", c.Name, q.pod.Name, q.pod.Spec.SchedulingGates[0].Name), true
	case q.pod.Spec.NodeName != "":
		return stuck("PodHasNodeName", fmt.Sprintf("Replace nodeName with a nodeSelector, or annotate the claim with %s=%s.", names.SelectedNode, q.pod.Spec.NodeName),
			"Pod %s sets nodeName, so it bypasses the scheduler, and nothing selects a node for claim %s.", q.pod.Name, c.Name), true
	}
	if q.needsCoordinator() {
		return stuck("NoCoordinator", startCoordinator, "Driver %s has no coordinator, so claim %s reaches no node.", q.Driver, c.Name), true
	}
	return Explanation{}, false
}

// populated explains a populator's target by its helper, which is what gets the volume.
func (q inquiry) populated() Explanation {
	c, helper := q.claim, q.Helper(q.claim)
	switch {
	case q.waited() <= q.Grace, helper != nil && helper.Bound:
		return fine("WaitingForPopulator", "Claim %s gets its volume from a populator.", c.Name)
	case helper != nil:
		return stuck("StillPending", fmt.Sprintf("Run: csi-node-provisioner explain pvc/%s -n %s", helper.Name, helper.Namespace),
			"Claim %s has waited %s for a populator, whose own claim %s is not bound.", c.Name, q.waited(), helper.Name)
	}
	return stuck("StillPending", "Check that the populator for that kind of data source is running, and that the data source exists.",
		"Claim %s has waited %s for a populator, which has made no claim of its own for it.", c.Name, q.waited())
}

// colocated returns the claims and pods that must share the claim's node.
func (q inquiry) colocated() (claims []*model.Claim, pods []*model.Pod) {
	c := q.claim
	switch {
	case q.unplaced():
		batch := q.Batch(c, false, state.NotPlaced)
		return batch.Unplaced, batch.Pods
	case c.EveryNode:
		return []*model.Claim{c}, nil
	case q.pod == nil:
		return []*model.Claim{c}, q.Users(c)
	}
	pod := model.PodOf(q.pod)
	return q.Siblings(c, pod), append(slices.DeleteFunc(q.Users(c), func(user *model.Pod) bool { return slices.Contains(user.Claims, c.Name) }), pod)
}

// filterNodes gives every node's verdict. Where only one node can serve, it also
// looks at what runs there, as the coordinator does before a move.
func (q inquiry) filterNodes(ctx context.Context, request placement.Request) (chosen string, verdicts []placement.Status, err error) {
	var candidates []placement.Candidate
	for _, node := range q.SortedNodes() {
		candidates = append(candidates, q.Candidate(node))
	}
	if chosen, verdicts = placement.Choose(request, candidates); chosen == "" || len(request.Sources)+len(request.Volumes) == 0 {
		return chosen, verdicts, nil
	}
	request.Neighbours, err = q.RunningNeighbours(ctx, &state.RunningPods{API: q.cluster.API.CoreV1()}, request.Pods, chosen)
	chosen, verdicts = placement.Choose(request, candidates)
	return chosen, verdicts, err
}

func verdictOn(verdicts []placement.Status, node string) string {
	if i := slices.IndexFunc(verdicts, func(v placement.Status) bool { return v.Node == node }); i >= 0 {
		return verdicts[i].String()
	}
	return string(placement.NoNode)
}

func (q inquiry) afterPlacement(ctx context.Context, request placement.Request, chosen string, verdicts []placement.Status) (Explanation, error) {
	c, class := q.claim, q.Class(q.claim.Class)
	nodeState := q.NodeState(c.Selected)
	switch {
	case chosen == "" && len(request.Sources) > 0 && request.Sources[0].Node != c.Selected:
		source := request.Sources[0]
		return stuck("SourceUnreachable", fmt.Sprintf("Clear what rules that node out or, if the driver copies between nodes, annotate the class with %s=any. "+
			"With --mover-image and %s=allowed, the copy is moved to its pod.", names.SourcePlacement, names.Move),
			"Claim %s can only be copied from %s on node %s, which cannot be used: %s.", c.Name, source.Source, source.Node, verdictOn(verdicts, source.Node)), nil
	case c.Selected != "" && nodeState == placement.Foreign && q.waited() <= q.Grace:
		return fine("OtherProvisioner", "Claim %s is selected for node %s, which another provisioner serves.", c.Name, c.Selected), nil
	case c.Selected != "" && nodeState == placement.Foreign:
		return stuck("StillPending", "See the log of that node's provisioner. To have another node chosen: "+q.unselect(),
			"Claim %s has waited %s for node %s, which another provisioner serves.", c.Name, q.waited(), c.Selected), nil
	case c.BlankSelection, c.Selected != "" && nodeState != placement.Serving && nodeState != placement.Failing && nodeState != placement.Unheard && !c.EveryNode:
		advice := "It is released after the rescue grace; to keep it there, start the driver on that node."
		if !q.Coordinator.Live && nodeState != placement.DriverAway {
			advice = "Start the driver and its sidecar on that node. To have another node chosen: " + q.unselect()
		} else if !class.Guarded() {
			advice += " To keep the scheduler from such nodes, " + class.GuardAdvice() + "."
		}
		return stuck("SelectedNodeUnserved", advice, "Claim %s is selected for node %q, which cannot answer: %s.", c.Name, c.Selected, nodeState), nil
	case chosen == "" && c.Selected == "":
		return stuck("NoNodeFits", "Free or add space, add a node, create the claim again with a smaller request, or lift what rules the nodes out.",
			"%s", placement.Summary(request, verdicts)), nil
	}
	return q.underWay(ctx, chosen)
}

func (q inquiry) unselect() string {
	return fmt.Sprintf("kubectl annotate pvc %s -n %s %s-", q.claim.Name, q.claim.Namespace, names.SelectedNode)
}

// underWay explains a claim that nothing in the cluster's state holds up, by its events and its age.
func (q inquiry) underWay(ctx context.Context, chosen string) (Explanation, error) {
	c := q.claim
	last, err := q.lastWarning(ctx, names.ProvisioningFailed, names.NodeFailing, names.CopyFailed, names.CleanupFailed, names.RoutingRefused)
	switch {
	case err != nil:
		return Explanation{}, err
	case last != nil && last.Reason == string(names.RoutingRefused) && c.Route == "":
		return stuck("RoutingRefused", "Allow the write that the message names.", "%s", last.Message), nil
	case c.Selected == "" && !q.Immediate(c):
		return stuck("NotScheduled", "See what the scheduler says. If the class names our labels, check that the nodes have them.",
			"Claim %s would fit on node %s, but the scheduler has not selected a node for pod %s.%s", c.Name, chosen, q.pod.Name, schedulerSays(q.pod)), nil
	case last != nil && last.Reason != string(names.RoutingRefused):
		return stuck("ProvisioningFailed", "Mend what the message names, and the claim is retried by itself. If that is a field of the claim, create the claim again.",
			"The last attempt at claim %s failed: %s", c.Name, last.Message), nil
	case q.waited() > q.Grace:
		return stuck("StillPending", q.stallAdvice(), "Claim %s has waited %s for %s.", c.Name, q.waited(), cmp.Or(q.WaitsFor(c), "its volume")), nil
	case c.Selected != "":
		return fine("Provisioning", "Node %s is making the volume of claim %s.", c.Selected, c.Name), nil
	}
	return fine("Provisioning", "Claim %s fits on node %s, and is about to be placed.", c.Name, chosen), nil
}

// stallAdvice says where to look next, which is at whoever has the next step.
func (q inquiry) stallAdvice() string {
	switch c, h := q.claim, q.Heartbeat(q.claim.Selected); {
	case c.Provisioner == "":
		return "Check that kube-controller-manager is running."
	case c.EveryNode:
		return "Check that some node is ready and within the class's allowedTopologies."
	case c.Selected == "":
		return "See the coordinator's log. With --node-deployment-immediate-binding=false, another controller has to select the node."
	case c.Route == "" && h != nil && !h.Unrouted:
		return "Explain the pod's other claims, and see the coordinator's log."
	}
	return fmt.Sprintf("See the logs of the driver and its sidecar on node %s. A large volume or a copy may just be slow.", q.claim.Selected)
}

// lastWarning returns the claim's latest event with one of the reasons, or nil.
func (q inquiry) lastWarning(ctx context.Context, reasons ...names.Reason) (*corev1.Event, error) {
	return q.lastWarningOn(ctx, q.claim.Subject(), reasons...)
}

func (i *Inspector) lastWarningOn(ctx context.Context, object *corev1.ObjectReference, reasons ...names.Reason) (last *corev1.Event, err error) {
	about := fields.Set{"involvedObject.uid": string(object.UID), "type": corev1.EventTypeWarning}
	list, err := i.cluster.API.CoreV1().Events(cmp.Or(object.Namespace, metav1.NamespaceDefault)).List(ctx, metav1.ListOptions{FieldSelector: fields.SelectorFromSet(about).String()})
	if err != nil {
		return nil, fmt.Errorf("list events: %w", err)
	}
	for _, event := range list.Items {
		if slices.Contains(reasons, names.Reason(event.Reason)) && (last == nil || !event.LastTimestamp.Before(&last.LastTimestamp)) {
			last = &event
		}
	}
	return last, nil
}

func verdictsOf(verdicts []placement.Status) []NodeVerdict {
	all := make([]NodeVerdict, len(verdicts))
	for i, v := range verdicts {
		all[i] = NodeVerdict{Node: v.Node, Fits: v.Reason == placement.None, Obstacle: string(v.Reason), Detail: v.String()}
	}
	return all
}
