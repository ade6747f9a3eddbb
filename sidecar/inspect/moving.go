package inspect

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
func (q inquiry) moving() (e Explanation, found bool) {
	c, move := q.claim, q.claim.Move()
	status := move.Status
	again := fmt.Sprintf("csi-node-provisioner move pvc/%s -n %s", c.Name, c.Namespace)
	switch {
	case status.Phase.UnderWay():
		e = fine("Moving", "Claim %s is being moved from node %s to node %s. The move is %s, and %s.", c.Name, status.From, status.To, status.Phase, cmp.Or(status.Message, "going on"))
	case status.Request != move.Request:
	case status.Phase == v1alpha1.Queued:
		e = fine("Moving", "Claim %s is queued for a move: %s.", c.Name, cmp.Or(status.Message, "it is about to start"))
	case status.Phase == v1alpha1.Refused:
		e = stuck("MoveRefused", "Mend that, and the move starts by itself.", "Claim %s cannot be moved: %s.", c.Name, status.Message)
	case status.Phase == v1alpha1.Failed:
		e = stuck("MoveFailed", fmt.Sprintf("Mend that, and run: %s. To give up, add --cancel.", again),
			"The move of claim %s from node %s to node %s failed: %s.", c.Name, status.From, status.To, strings.TrimSuffix(status.Message, "."))
	}
	return e, e.Reason != ""
}

// moveAdvice gives the command that moves a claim to a node, or to any.
func (q inquiry) moveAdvice(c *model.Claim, to string) string {
	advice := fmt.Sprintf("move the volume, with: csi-node-provisioner move pvc/%s -n %s%s", c.Name, c.Namespace, state.When(to != "", " --to "+to))
	if !q.Movable(c) {
		return fmt.Sprintf("%s (which needs --mover-image, and %s=allowed on the class).", advice, names.Move)
	}
	return advice + " (it keeps its data)."
}
