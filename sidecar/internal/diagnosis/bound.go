package diagnosis

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

func (q Case) bound() Finding {
	c, pv := q.Claim, q.PV
	switch {
	case pv == nil:
		return q.pvMissing()
	case c.Terminating && c.Protected && q.SourceInUse(model.Source{Kind: model.FromClaim, Namespace: c.Namespace, Name: c.Name}):
		return stuck(Terminating, "Let the clone finish, or delete it.", "Claim %s is being deleted, but is kept for a clone that is still pending.", c.Name)
	case c.Terminating:
		return q.terminating()
	case pv.EveryNode:
		return q.copies()
	}

	held := q.Owner(pv)
	home := held.Node
	h := q.Heartbeat(home)
	switch {
	case held.Status == owner.Displaced && (pv.Creator != "" || q.OwnerByPV(pv).Status == owner.Lost):
		return stuck(VolumeDisplaced, "Run: "+owner.AdoptCommand(held.Candidates[0]),
			"The volume of claim %s is on node %s, but its PV points to node %s.", c.Name, held.Candidates[0], cmp.Or(pv.Creator, "unknown"))
	case held.Status == owner.Lost, held.Status != owner.Held && pv.Creator != "":
		return stuck(NodeLost, fmt.Sprintf("Bring the node or its disk back, or delete the claim, its pod and the PV to start afresh. A class annotated %s=delete has that done.", names.OnNodeLoss),
			"The volume of claim %s is on node %s, which no longer exists.%s", c.Name, cmp.Or(pv.Creator, "unknown"), q.olderCopy(pv))
	case h != nil && slices.Contains(q.Findings(h).Missing, pv):
		return stuck(VolumeMissing, "Restore the disk, or delete the claim. No empty volume is made in its place.",
			"The driver on node %s does not have the volume of claim %s.%s", home, c.Name, q.olderCopy(pv))
	}
	return q.atHome(home, h)
}

// atHome explains a claim whose volume is where its PV says. h may be nil.
func (q Case) atHome(home string, h *model.Heartbeat) Finding {
	c := q.Claim
	aboutMove, moves := q.moving()
	if f, found := q.confinement(home); found && (!moves || aboutMove.Stuck()) {
		f.Cause = strings.TrimSpace(f.Cause + " " + aboutMove.Cause)
		return f
	}
	nodeState := q.NodeState(home)
	unserved := h != nil && nodeState != placement.Serving && nodeState != placement.Failing
	asked := c.Move().Request != "" && !c.Move().Answered()
	heldUpByNode := unserved && aboutMove.Stuck()
	switch {
	case moves && !heldUpByNode:
		return aboutMove
	case asked && !q.Moves:
		return stuck(MoveRefused, "Give the coordinator --mover-image and its permissions, or remove the annotation.", "Claim %s asks to be moved, but moves are off.", c.Name)
	case unserved:
		return stuck(VolumeNodeUnserved, "Start the driver and its sidecar on that node.", "The volume of claim %s is on node %s: %s.", c.Name, home, nodeState)
	case asked && q.Leaderless:
		return stuck(NoCoordinator, StartCoordinator, "Claim %s asks to be moved, but driver %s has no coordinator.", c.Name, q.Driver)
	case asked:
		return fineAs(Moving, "Claim %s is about to be moved.", c.Name)
	case c.Needs != 0:
		return q.changing("node "+home, h)
	}
	return fineAs(Bound, "Claim %s is bound to volume %s on node %s.", c.Name, q.PV.Name, cmp.Or(home, q.PV.Creator, "unknown"))
}

func (q Case) olderCopy(pv *model.Volume) string {
	return strings.TrimRight(" "+q.OlderCopy(pv), " ")
}

// confinement finds out whether the pod's volumes leave it a node to run on.
func (q Case) confinement(home string) (f Finding, found bool) {
	pod := q.Pod
	if pod == nil || home == "" {
		return f, false
	}
	if pod.Node != "" {
		there := q.Nodes.Get(pod.Node)
		return stuck(PodOnWrongNode, "Remove nodeName from the pod, or set it to the volume's node.",
			"Pod %s is on node %s, but the volume of claim %s is on node %s.", pod.Name, pod.Node, q.Claim.Name, home), there != nil && !q.Admitter(q.PV.Affinity)(there)
	}
	choice := q.Choice()
	if choice.Node != "" || q.PV.Affinity == "" {
		return f, false
	}
	allow := "Let the pod run on that node."
	if node := q.Nodes.Get(home); node != nil && node.Cordoned {
		allow = "Let the pod back, with: kubectl uncordon " + home + "."
	}
	f = stuck(PodCannotRunAtVolume, allow+" Or "+q.moveAdvice(q.Claim, "")+" Or, if the data is expendable, delete the claim so that it is made elsewhere.",
		"The volume of claim %s is on node %s, where pod %s cannot run: %s.", q.Claim.Name, home, pod.Name, verdictOn(choice.Statuses, home))
	for _, other := range q.Mounted(pod) {
		pv := q.Volumes.Get(other.Volume)
		if pv != nil && other.Move().Status.Phase.UnderWay() {
			return Finding{}, false // That claim's own finding tells.
		}
		if pv != nil && q.Origin(pv) != "" && !q.Admitter(pv.Affinity)(q.Nodes.Get(home)) {
			f = stuck(VolumesSplit, fmt.Sprintf("Either %s Or delete one claim, and create it again with the same %s annotation as the other, or along with the pod.", q.moveAdvice(other, home), names.Group),
				"Pod %s can run nowhere: the volume of claim %s is on node %s, and that of claim %s on node %s.", pod.Name, q.Claim.Name, home, other.Name, cmp.Or(q.Owner(pv).Node, pv.Creator))
		}
	}
	f.Nodes = choice.Statuses
	return f, true
}

func (q Case) copies() Finding {
	f := fineAs(Bound, "Claim %s is bound to volume %s, of which each eligible node makes its own copy.", q.Claim.Name, q.Claim.Volume)
	if failure := q.Warnings.last(names.CopyFailed, names.CopyIDMismatch); failure != nil {
		f.Advice = "The last warning was: " + failure.Message
	}
	return f
}
