package diagnosis

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// moving explains a claim that the coordinator has answered about a move, unless that is over and done with.
func (q Case) moving() (f Finding, found bool) {
	c, move := q.Claim, q.Claim.Move()
	status := move.Status
	switch {
	case isOpen(status.Phase) && q.Cluster != nil && !q.Led && q.Leaderless:
		f = stuck(NoCoordinator, StartCoordinator, "The move of claim %s stands still in %s, as driver %s has no coordinator.", c.Name, status.Phase, q.Driver)
	case status.Phase.UnderWay():
		f = q.moveUnderWay()
	case status.Request != move.Request:
	case status.Phase == v1alpha1.Queued:
		f = fineAs(Moving, "Claim %s is queued for a move: %s.", c.Name, cmp.Or(status.Message, "it is about to start"))
	case status.Phase == v1alpha1.Refused:
		f = stuck(MoveRefused, "Mend that, and the move starts by itself.", "Claim %s cannot be moved: %s.", c.Name, status.Message)
	case status.Phase == v1alpha1.Failed:
		f = stuck(MoveFailed, fmt.Sprintf("Mend that, and run: %s. To give up, add --cancel.", moveCommand(c)),
			"The move of claim %s from node %s to node %s failed: %s.", c.Name, status.From, status.To, strings.TrimSuffix(status.Message, "."))
	}
	return f, f.Reason != ""
}

func isOpen(phase v1alpha1.Phase) bool { return phase.UnderWay() || phase == v1alpha1.Queued }

func (q Case) moveUnderWay() Finding {
	c, status := q.Claim, q.Claim.Move().Status
	f := fineAs(Moving, "Claim %s is being moved from node %s to node %s. The move is %s, and %s.",
		c.Name, status.From, status.To, status.Phase, cmp.Or(strings.TrimSuffix(status.Message, "."), "going on"))
	giveUp := state.When(!status.Phase.Committed(), " To call the move off, run: "+cancelCommand(c))
	switch {
	case status.Actor != "" && status.Pod != "":
		f.Reason, f.Advice = MoveBlocked, q.deleteAdvice(status)+giveUp
	case status.Actor != "":
		f.Reason, f.Advice = MoveBlocked, fmt.Sprintf("The next step is for %s, as the message says.%s", status.Actor, giveUp)
	case status.Advanced != 0 && since(q.Now, status.Advanced) > q.patience(slowGraces):
		f.Reason, f.Advice = MoveStalled, "Mend what it waits for."+giveUp
		f.Cause += fmt.Sprintf(" It has made no progress for %s.", since(q.Now, status.Advanced))
	}
	return f
}

// deleteAdvice closes the old node first. A successor that starts there before the move has noticed is protected by the same budget.
func (q Case) deleteAdvice(status model.MoveStatus) string {
	const effect = "Deleting the pod lets the move go on"
	deletion := fmt.Sprintf("kubectl delete pod %s -n %s", status.Pod, q.Claim.Namespace)
	if q.Cluster != nil && q.Nodes.Get(status.From) != nil && q.Nodes.Get(status.From).Closed() {
		return fmt.Sprintf("%s: %s.", effect, deletion)
	}
	return fmt.Sprintf("%s, unless it starts again at once. To rule that out, run: kubectl cordon %s && %s. Uncordon the node after the move.", effect, status.From, deletion)
}

func moveCommand(c *model.Claim) string {
	return fmt.Sprintf("csi-node-provisioner move pvc/%s -n %s", c.Name, c.Namespace)
}

func cancelCommand(c *model.Claim) string { return moveCommand(c) + " --cancel" }

// moveAdvice gives the command that moves a claim to a node, or to any.
func (q Case) moveAdvice(c *model.Claim, to string) string {
	advice := "move the volume, with: " + moveCommand(c) + state.When(to != "", " --to "+to)
	if q.Cluster == nil || !q.Movable(c) {
		return fmt.Sprintf("%s (which needs --mover-image, and %s=allowed on the class).", advice, names.Move)
	}
	return advice + " (it keeps its data)."
}
