package diagnosis

import (
	"cmp"
	"fmt"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// A ContentFinding says which node a snapshot belongs on, and what keeps it from being served there.
type ContentFinding struct {
	// Node is empty if that is not known, or cannot go into a label.
	Node string
	// Gone says that the node does not exist.
	Gone bool
	// Cause and Advice are sentences. They are empty if nothing is known to be amiss.
	Cause, Advice string
}

// Content finds the node of a content. pv is the volume that it was taken of, or nil if that is not known.
func Content(v *state.View, content *model.Content, pv *model.Volume) ContentFinding {
	if v.Nodes.Get(content.Node) != nil {
		return ContentFinding{Node: content.Node} // Whoever set the label, it stands.
	}
	byHand := fmt.Sprintf("kubectl label volumesnapshotcontent %s %s=NODE --overwrite", content.Name, names.SnapshotNode)
	var held owner.Owner
	if pv != nil {
		held = v.Owner(pv)
	}
	imported := content.Node == "" && pv == nil
	switch {
	case !fitsLabel(held.Node):
		return ContentFinding{
			Cause:  fmt.Sprintf("Its volume is on node %s, whose name is too long for the label that csi-snapshotter selects by.", held.Node),
			Advice: "Keep volumes that need snapshots on nodes whose names have at most 63 characters.",
		}
	case held.Node != "":
		return ContentFinding{Node: held.Node}
	case held.Status == owner.Displaced:
		return ContentFinding{
			Cause:  fmt.Sprintf("Its volume is on node %s, but its PV points elsewhere.", held.Candidates[0]),
			Advice: "Run: " + owner.AdoptCommand(held.Candidates[0]),
		}
	case held.Status == owner.EveryNode:
		return ContentFinding{Cause: "Its volume has an independent copy on every node.", Advice: "To choose the copy, run: " + byHand}
	case imported && v.Nodes.Get(content.NotedNode) != nil && fitsLabel(content.NotedNode):
		return ContentFinding{Node: content.NotedNode}
	case content.Node != "" || (pv != nil && pv.Creator != ""):
		return ContentFinding{
			Gone: true, Cause: fmt.Sprintf("Its node, %s, no longer exists.", cmp.Or(content.Node, ptr.Deref(pv, model.Volume{}).Creator)),
			Advice: fmt.Sprintf("If the disk is on another node now, run adopt for that node. If it is gone for good, delete the snapshot, and remove the finalizer %s from content %s.",
				names.ContentFinalizer, content.Name),
		}
	}
	return ContentFinding{Cause: "Nothing says which node has it, or its volume.", Advice: "Run: " + byHand}
}

func fitsLabel(node string) bool { return len(validation.IsValidLabelValue(node)) == 0 }

// Untaken is the finding for a content that has been sent to its node, and that nothing there has answered.
func Untaken(node string) ContentFinding {
	return ContentFinding{
		Node: node, Cause: fmt.Sprintf("It was sent to node %s, but nothing there has taken it up.", node),
		Advice: "Check that csi-snapshotter runs beside the driver on that node, with --node-deployment and NODE_NAME. The chart adds it with snapshots.enabled.",
	}
}
