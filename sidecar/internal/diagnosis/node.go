package diagnosis

import (
	"fmt"
	"slices"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kept"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// A NodeCase is one driver on one node.
type NodeCase struct {
	*Cluster
	Name  string
	Found findings.Findings
	// Drain is nil if a drain would pass, and rightly so.
	Drain *Drain
	// Problems are those in its heartbeat.
	Problems []string
	Volumes  int
	// Claims are the findings of those that wait for the node, and Pods of those that its volumes keep down.
	Claims, Pods []Finding
}

// Finding diagnoses the node.
func (q NodeCase) Finding() Finding {
	f, d := q.serving(), q.Drain
	switch {
	case d == nil || !d.Waiting:
	case f.Stuck():
		f.Cause += " " + d.Cause
		f.Advice = strings.TrimSpace(f.Advice + " " + d.Advice)
	case d.Stuck:
		f = stuck(DrainHeld, d.Advice, "%s", d.Cause)
	default:
		f = Finding{Reason: Draining, Cause: d.Cause, Advice: d.Advice}
	}
	if node := q.Nodes.Get(q.Name); node != nil && node.Cordoned {
		f.Cause += " It is cordoned."
	}
	return f
}

func (q NodeCase) serving() Finding {
	claims, pods := Summarize(q.Claims, "pending claim"), Summarize(q.Pods, "pending pod")
	switch nodeState := q.NodeState(q.Name); {
	case nodeState == placement.Failing:
		return stuck(NodeFailing, "Mend the disk or the driver, and the node takes claims again.", "Node %s %s.", q.Name, strings.Join(q.Problems, "; "))
	case nodeState != placement.Serving:
		return stuck(NodeUnserved, "Start the driver and its sidecar on that node.", "Node %s does not serve driver %s: %s.", q.Name, q.Driver, nodeState)
	case len(q.Found.Missing) > 0:
		var pvs []string
		for _, pv := range q.Found.Missing {
			pvs = append(pvs, pv.Name)
		}
		return stuck(VolumeMissing, "Restore the disk, or delete their claims.", "Driver %s on node %s lacks the volumes of %s.", q.Driver, q.Name, strings.Join(pvs, ", "))
	case len(q.Found.Displaced) > 0:
		return stuck(VolumeDisplaced, "Run: "+owner.AdoptCommand(q.Name), "Node %s has %s whose PVs point elsewhere.", q.Name, model.Count(len(q.Found.Displaced), "volume"))
	case claims.Stuck():
		return claims
	case pods.Stuck():
		return pods
	}
	f := fineAs(NodeReady, "Node %s serves driver %s, with %s and %s.", q.Name, q.Driver, model.Count(q.Volumes, "volume"), model.Count(len(q.Claims), "pending claim"))
	f.Advice = strings.Join(q.Problems, "; ")
	return f
}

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

// DrainOf returns nil if a drain would pass, and rightly so. blocked says that the node has a running blocker.
func DrainOf(v *state.View, node *model.Node, hold kept.Hold, blocked bool) *Drain {
	if !blocked {
		if !hold.Lasting() {
			return nil
		}
		return &Drain{
			Cause:  fmt.Sprintf("No blocker runs on node %s, so a drain would not wait for %s.", node.Name, hold),
			Advice: "Give the coordinator --blocker-image and its permissions, and see the Node's events.",
		}
	}
	d := &Drain{Held: true, Waiting: node.Closed(), Advice: hold.WaysOut(node.Name)}
	d.Cause = fmt.Sprintf("The drain of node %s is held for %s.", node.Name, hold)
	needsAPerson := hold.NeedsAPerson()
	if hold.Count() == 0 {
		d.Cause = fmt.Sprintf("The drain of node %s is held until its sidecar reports that it has no data.", node.Name)
		needsAPerson = !node.Drain.Allowed && v.NodeState(node.Name) != placement.Serving
	}
	for _, claim := range slices.Concat(hold.ToMove, hold.Moving) {
		if why := whyNotMoving(v, v.Claims.Get(claim)); why != "" && d.Waiting {
			d.Cause += fmt.Sprintf(" Claim %s is not moving: %s.", claim, why)
			needsAPerson = true
		}
	}
	d.Stuck = needsAPerson && node.Leaving()
	return d
}

// whyNotMoving returns "" for a claim, which may be nil, whose move needs nobody.
func whyNotMoving(v *state.View, c *model.Claim) string {
	if c == nil {
		return ""
	}
	if !v.Moves {
		return "moves are off"
	}
	if status := c.Move().Status; status.Phase == v1alpha1.Refused || status.Phase == v1alpha1.Failed || status.Actor != "" {
		return status.Message
	}
	return ""
}

// Unheard is the finding for a node from which no sidecar has sent a heartbeat.
func Unheard(node string) Finding {
	return stuck(NoSidecar, "If it should have volumes, check that the driver's pod runs there.", "No sidecar has sent a heartbeat from node %s.", node)
}
