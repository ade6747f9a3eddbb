package diagnosis

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

func (q Case) pending() Finding {
	c := q.Claim
	if q.Hold != nil && q.Led {
		return stuck(WaitingForOldVolume, q.Hold.Advice, "Claim %s gets no new volume, and waits for %s.", c.Name, q.Hold.For)
	}
	if f, found := q.beforePlacement(); found {
		return f
	}
	if q.SourceTrouble != nil {
		return stuck(SourceNotReady, "Wait for the source, or create the claim again with another.", "Claim %s is waiting for %v.", c.Name, q.SourceTrouble)
	}
	choice := q.Choice()
	f := q.afterPlacement(choice.Request, choice.Node, choice.Statuses)
	f.Nodes = choice.Statuses
	return f
}

// unplaced reports whether the claim's node is ours to choose.
func (q Case) unplaced() bool {
	return q.Immediate(q.Claim) && q.Claim.Selected == "" && !q.Claim.EveryNode
}

// beforePlacement finds the causes that no choice of node could mend.
func (q Case) beforePlacement() (f Finding, found bool) {
	c, class := q.Claim, q.Class(q.Claim.Class)
	switch {
	case c.Terminating:
		return q.terminating(), true
	case class == nil:
		return notOurs(c), true
	case c.Unclear:
		return stuck(InvalidAnnotation, "Correct the annotation.", "Claim %s waits because its %s.", c.Name, strings.Join(c.Problems, ", and its ")), true
	case c.EveryNode && class.EveryNodeRefusal(c) != "":
		return stuck(EveryNodeRefused, class.EveryNodeRefusal(c), "Claim %s asks for a volume on every node, which is refused.", c.Name), true
	case c.Unsupported != "":
		return stuck(ProvisioningFailed, "Delete the claim, and create it again as the message says.", "No node can make claim %s: %s.", c.Name, c.Unsupported), true
	case c.Populated && (class.Immediate() || q.NodeState(c.Selected) == placement.Serving || q.NodeState(c.Selected) == placement.Foreign):
		return q.populated(), true
	case class.Immediate() || c.Selected != "":
	case q.Pod == nil:
		return fineAs(WaitingForPod, "Claim %s waits for a pod that mounts it, as class %s is WaitForFirstConsumer.", c.Name, c.Class), true
	case q.Pod.Gated:
		return fineAs(WaitingForPod, "Claim %s waits for pod %s, which has the scheduling gate %s.", c.Name, q.Pod.Name, q.Pod.Gate), true
	case q.Pod.Node != "":
		return stuck(PodHasNodeName, fmt.Sprintf("Replace nodeName with a nodeSelector, or annotate the claim with %s=%s.", names.SelectedNode, q.Pod.Node),
			"Pod %s sets nodeName, so it bypasses the scheduler, and nothing selects a node for claim %s.", q.Pod.Name, c.Name), true
	}
	if q.Leaderless {
		return stuck(NoCoordinator, StartCoordinator, "Driver %s has no coordinator, so claim %s reaches no node.", q.Driver, c.Name), true
	}
	return Finding{}, false
}

// populated explains a populator's target by its helper, which is what gets the volume.
func (q Case) populated() Finding {
	c, helper := q.Claim, q.Helper(q.Claim)
	filling := helper != nil && helper.Bound
	switch {
	case q.waited() <= q.Grace, filling && q.waited() <= q.patience(downGraces):
		return fineAs(WaitingForPopulator, "Claim %s gets its volume from a populator.", c.Name)
	case filling:
		return stuck(StillPending, "See the populator's log. A large volume may just be slow.",
			"Claim %s has waited %s for a populator, which has its volume as claim %s and has not handed it over.", c.Name, q.waited(), helper.Name)
	case helper != nil:
		return stuck(StillPending, fmt.Sprintf("Run: csi-node-provisioner explain pvc/%s -n %s", helper.Name, helper.Namespace),
			"Claim %s has waited %s for a populator, whose own claim %s is not bound.", c.Name, q.waited(), helper.Name)
	}
	return stuck(StillPending, "Check that the populator for that kind of data source is running, and that the data source exists.",
		"Claim %s has waited %s for a populator, which has made no claim of its own for it.", c.Name, q.waited())
}

func verdictOn(verdicts []placement.Status, node string) string {
	if i := slices.IndexFunc(verdicts, func(v placement.Status) bool { return v.Node == node }); i >= 0 {
		return verdicts[i].String()
	}
	return string(placement.NoNode)
}

func (q Case) afterPlacement(request placement.Request, chosen string, verdicts []placement.Status) Finding {
	c, class := q.Claim, q.Class(q.Claim.Class)
	nodeState := q.NodeState(c.Selected)
	switch {
	case chosen == "" && len(request.Sources) > 0 && request.Sources[0].Node != c.Selected:
		source := request.Sources[0]
		return stuck(SourceUnreachable, fmt.Sprintf("Clear what rules that node out or, if the driver copies between nodes, annotate the class with %s=any. "+
			"With --mover-image and %s=allowed, the copy is moved to its pod.", names.SourcePlacement, names.Move),
			"Claim %s can only be copied from %s on node %s, which cannot be used: %s.", c.Name, source.Source, source.Node, verdictOn(verdicts, source.Node))
	case c.Selected != "" && nodeState == placement.Foreign && q.waited() <= q.Grace:
		return fineAs(OtherProvisioner, "Claim %s is selected for node %s, which another provisioner serves.", c.Name, c.Selected)
	case c.Selected != "" && nodeState == placement.Foreign:
		return stuck(StillPending, "See the log of that node's provisioner. To have another node chosen: "+q.unselect(),
			"Claim %s has waited %s for node %s, which another provisioner serves.", c.Name, q.waited(), c.Selected)
	case c.BlankSelection, c.Selected != "" && nodeState != placement.Serving && nodeState != placement.Failing && nodeState != placement.Unheard && !c.EveryNode:
		advice := "It is released after the rescue grace; to keep it there, start the driver on that node."
		if !q.Led && nodeState != placement.DriverAway {
			advice = "Start the driver and its sidecar on that node. To have another node chosen: " + q.unselect()
		} else if !class.Guarded() {
			advice += " To keep the scheduler from such nodes, " + class.GuardAdvice() + "."
		}
		return stuck(SelectedNodeUnserved, advice, "Claim %s is selected for node %q, which cannot answer: %s.", c.Name, c.Selected, nodeState)
	case chosen == "" && c.Selected == "":
		return stuck(NoNodeFits, "Free or add space, add a node, create the claim again with a smaller request, or lift what rules the nodes out.",
			"%s", placement.Summary(request, verdicts))
	}
	return q.underWay(chosen)
}

func (q Case) unselect() string {
	return fmt.Sprintf("kubectl annotate pvc %s -n %s %s-", q.Claim.Name, q.Claim.Namespace, names.SelectedNode)
}

// underWay explains a claim that nothing in the cluster's state holds up, by its events and its age.
func (q Case) underWay(chosen string) Finding {
	c := q.Claim
	last := q.Warnings.last(names.ProvisioningFailed, names.NodeFailing, names.CopyFailed, names.CleanupFailed, names.RoutingRefused)
	switch {
	case last != nil && last.Reason == names.RoutingRefused && c.Route == "":
		return stuck(RoutingRefused, "Allow the write that the message names.", "%s", last.Message)
	case c.Selected == "" && !q.Immediate(c) && q.Pod != nil:
		return stuck(NotScheduled, "See what the scheduler says. If the class names our labels, check that the nodes have them.",
			"Claim %s would fit on node %s, but the scheduler has not selected a node for pod %s.%s", c.Name, chosen, q.Pod.Name, schedulerSays(q.Pod))
	case last != nil && last.Reason != names.RoutingRefused:
		return stuck(ProvisioningFailed, "Mend what the message names, and the claim is retried by itself. If that is a field of the claim, create the claim again.",
			"The last attempt at claim %s failed: %s", c.Name, last.Message)
	case q.waited() > q.Grace:
		return stuck(StillPending, q.stallAdvice(), "Claim %s has waited %s for %s.", c.Name, q.waited(), cmp.Or(WaitsFor(q.View, c), "its volume"))
	case c.Selected != "":
		return fineAs(Provisioning, "Node %s is making the volume of claim %s.", c.Selected, c.Name)
	}
	return fineAs(Provisioning, "Claim %s fits on node %s, and is about to be placed.", c.Name, chosen)
}

// stallAdvice says where to look next, which is at whoever has the next step.
func (q Case) stallAdvice() string {
	switch c, h := q.Claim, q.Heartbeat(q.Claim.Selected); {
	case c.Provisioner == "":
		return "Check that kube-controller-manager is running."
	case c.EveryNode:
		return "Check that some node is ready and within the class's allowedTopologies."
	case c.Selected == "":
		return "See the coordinator's log. With --node-deployment-immediate-binding=false, another controller has to select the node."
	case c.Route == "" && h != nil && !h.Unrouted:
		return "Explain the pod's other claims, and see the coordinator's log."
	}
	return fmt.Sprintf("See the logs of the driver and its sidecar on node %s. A large volume or a copy may just be slow.", q.Claim.Selected)
}
