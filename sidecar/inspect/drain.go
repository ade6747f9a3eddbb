package inspect

import (
	"fmt"
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/retain"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A Drain says what a drain of a node waits for, or should.
type Drain struct {
	// Held is false if the node lacks the running blocker that it should have.
	Held bool `json:"held"`
	// Waiting says that the node is cordoned or being removed, and held.
	Waiting bool `json:"waiting,omitempty"`
	// Stuck says that a drain has begun, and will not pass by itself.
	Stuck  bool   `json:"stuck,omitempty"`
	Cause  string `json:"cause"`
	Advice string `json:"advice"`
}

// drainOf returns nil if a drain would pass, and rightly so.
func (s *clusterState) drainOf(node *model.Node, held holdings) *Drain {
	hold := held.HoldOn(node)
	if held.blockers.Count(node.Name) == 0 {
		if !hold.Lasting() {
			return nil
		}
		return &Drain{
			Cause:  fmt.Sprintf("No blocker runs on node %s, so a drain would not wait for %s.", node.Name, hold),
			Advice: "Give the coordinator --blocker-image and its permissions, and see the Node's events.",
		}
	}
	d := &Drain{Held: true, Waiting: node.Closed(), Cause: retain.HeldFor(node.Name, hold), Advice: hold.WaysOut(node.Name)}
	needsAPerson := hold.NeedsAPerson() || hold.Count() == 0
	for _, claim := range slices.Concat(hold.ToMove, hold.Moving) {
		if why := s.whyNotMoving(s.Claims.Get(claim)); why != "" && d.Waiting {
			d.Cause += fmt.Sprintf(" Claim %s is not moving: %s.", claim, why)
			needsAPerson = true
		}
	}
	d.Stuck = needsAPerson && node.Leaving() && (hold.Count() > 0 || !node.Drain.Allowed)
	return d
}

// whyNotMoving returns "" for a claim, which may be nil, whose move needs nobody.
func (s *clusterState) whyNotMoving(c *model.Claim) string {
	if c == nil {
		return ""
	}
	if !s.Moves {
		return "moves are off"
	}
	if status := c.Move().Status; status.Phase == v1alpha1.Refused || status.Phase == v1alpha1.Failed || status.Actor != "" {
		return status.Message
	}
	return ""
}
