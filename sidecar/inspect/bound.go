package inspect

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

func (q inquiry) bound(ctx context.Context) (Explanation, error) {
	c := q.claim
	pv := q.Volumes.Get(c.Volume)
	switch {
	case pv == nil:
		return q.pvMissing(), nil
	case c.Terminating && c.Protected && q.SourceInUse(model.Source{Kind: model.FromClaim, Namespace: c.Namespace, Name: c.Name}):
		return stuck("Terminating", "Let the clone finish, or delete it.", "Claim %s is being deleted, but is kept for a clone that is still pending.", c.Name), nil
	case c.Terminating:
		return q.terminating(), nil
	case pv.EveryNode:
		return q.copies(ctx)
	}

	held := q.Owner(pv)
	home := held.Node
	h := q.Heartbeat(home)
	switch {
	case held.Status == owner.Displaced && (pv.Creator != "" || q.OwnerByPV(pv).Status == owner.Lost):
		return stuck("VolumeDisplaced", "Run: "+owner.AdoptCommand(held.Candidates[0]),
			"The volume of claim %s is on node %s, but its PV points to node %s.", c.Name, held.Candidates[0], cmp.Or(pv.Creator, "unknown")), nil
	case held.Status == owner.Lost, held.Status != owner.Held && pv.Creator != "":
		return stuck("NodeLost", fmt.Sprintf("Bring the node or its disk back, or delete the claim, its pod and the PV to start afresh. A class annotated %s=delete has that done.", names.OnNodeLoss),
			"The volume of claim %s is on node %s, which no longer exists.%s", c.Name, cmp.Or(pv.Creator, "unknown"), q.olderCopy(pv)), nil
	case h != nil && slices.Contains(q.Findings(h).Missing, pv):
		return stuck("VolumeMissing", "Restore the disk, or delete the claim. No empty volume is made in its place.",
			"The driver on node %s does not have the volume of claim %s.%s", home, c.Name, q.olderCopy(pv)), nil
	}
	if e, found := q.moving(); found {
		return e, nil
	}
	if e, found, err := q.confinement(ctx, home); found || err != nil {
		return e, err
	}
	if move := c.Move(); move.Request != "" && !move.Answered() {
		if !q.Moves {
			return stuck("MoveRefused", "Give the coordinator --mover-image and its permissions, or remove the annotation.", "Claim %s asks to be moved, but moves are off.", c.Name), nil
		}
		return fine("Moving", "Claim %s is about to be moved.", c.Name), nil
	}
	if c.Needs != 0 {
		return q.changing(ctx, home, h)
	}
	if nodeState := q.NodeState(home); h != nil && nodeState != placement.Serving && nodeState != placement.Failing {
		return stuck("VolumeNodeUnserved", "Start the driver and its sidecar on that node.", "The volume of claim %s is on node %s: %s.", c.Name, home, nodeState), nil
	}
	return fine("Bound", "Claim %s is bound to volume %s on node %s.", c.Name, pv.Name, cmp.Or(home, pv.Creator, "unknown")), nil
}

func (q inquiry) olderCopy(pv *model.Volume) string {
	return strings.TrimRight(" "+q.OlderCopy(pv), " ")
}

// confinement finds out whether the pod's volumes leave it a node to run on.
func (q inquiry) confinement(ctx context.Context, home string) (e Explanation, found bool, err error) {
	if q.pod == nil || home == "" {
		return e, false, nil
	}
	pod := model.PodOf(q.pod)
	if node := q.pod.Spec.NodeName; node != "" {
		pv, there := q.Volumes.Get(q.claim.Volume), q.Nodes.Get(node)
		return stuck("PodOnWrongNode", "Remove nodeName from the pod, or set it to the volume's node.",
			"Pod %s is on node %s, but the volume of claim %s is on node %s.", pod.Name, node, q.claim.Name, home), there != nil && !q.Admitter(pv.Affinity)(there), nil
	}
	request := q.Request(nil, []*model.Pod{pod}, nil)
	request.Among = []string{home}
	chosen, verdicts, err := q.filterNodes(ctx, request)
	if chosen != "" || err != nil || q.Volumes.Get(q.claim.Volume).Affinity == "" {
		return e, false, err
	}
	e = stuck("PodCannotRunAtVolume", "Let the pod run on that node. Or "+q.moveAdvice(q.claim, "")+" Or, if the data is expendable, delete the claim so that it is made elsewhere.",
		"The volume of claim %s is on node %s, where pod %s cannot run: %s.", q.claim.Name, home, pod.Name, verdictOn(verdicts, home))
	for _, other := range q.Mounted(pod) {
		if pv := q.Volumes.Get(other.Volume); pv != nil && q.Origin(pv) != "" && !q.Admitter(pv.Affinity)(q.Nodes.Get(home)) {
			e = stuck("VolumesSplit", fmt.Sprintf("Either %s Or delete one claim, and create it again with the same %s annotation as the other, or along with the pod.", q.moveAdvice(other, home), names.Group),
				"Pod %s can run nowhere: the volume of claim %s is on node %s, and that of claim %s on node %s.", pod.Name, q.claim.Name, home, other.Name, cmp.Or(q.Owner(pv).Node, pv.Creator))
		}
	}
	e.Nodes = verdictsOf(verdicts)
	return e, true, nil
}

func (q inquiry) copies(ctx context.Context) (Explanation, error) {
	failure, err := q.lastWarning(ctx, names.CopyFailed, names.CopyIDMismatch)
	e := fine("Bound", "Claim %s is bound to volume %s, of which each eligible node makes its own copy.", q.claim.Name, q.claim.Volume)
	if failure != nil {
		e.Advice = "The last warning was: " + failure.Message
	}
	return e, err
}
