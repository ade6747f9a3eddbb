// Package owner says which node holds a PV's volume. Nothing is deleted on any other
// ground. It does no I/O, so a node, the coordinator and the command line all agree.
//
// A volume's ID proves little: some drivers give one name the same ID on every node,
// and others give different volumes on different nodes the same ID.
package owner

import (
	"fmt"
	"slices"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A Node is a node that exists.
type Node struct {
	Name string
	// Labels include its driver's topology, if that is known.
	Labels map[string]string
}

// A Status says how much is known of a volume's place.
type Status int

const (
	// Unknown volumes have no creator that exists, and no affinity to go by.
	Unknown Status = iota
	// Held volumes are on Owner.Node.
	Held
	// EveryNode volumes have a copy on each node, which only that node's journal knows of.
	EveryNode
	// Ambiguous volumes could be on more than one node, counting those that are gone.
	Ambiguous
	// Lost volumes are on a node that no longer exists.
	Lost
	// Displaced volumes have been seen on a node that their PV does not point to.
	Displaced
)

// An Owner is the answer for one PV.
type Owner struct {
	Status Status
	// Node is empty unless the volume is Held.
	Node string
	// Inherited says that Node is not the PV's creator, but the one node that its affinity means.
	Inherited bool
	// Disputed says that the PV's creator exists too, so the PV may be only that node's word about this one.
	Disputed bool
	// Candidates are the nodes that an Ambiguous volume's affinity admits, or that a Displaced one was seen on.
	Candidates []string
}

// Of returns a PV's owner. creator is the node of that name, or nil if there is none.
// If that does not settle it, nodes is called for those that the affinity may admit.
func Of(pv *model.Volume, creator *Node, nodes func() []Node) Owner {
	switch {
	case pv.EveryNode:
		return Owner{Status: EveryNode}
	case creator != nil && Made(pv, *creator):
		return Owner{Status: Held, Node: creator.Name}
	case pv.Affinity == "":
		return Owner{Status: Unknown}
	}
	affinity := pv.Affinity.Parse()
	var admitted []string
	for _, node := range nodes() {
		if affinity.Admits(node.Name, node.Labels) {
			admitted = append(admitted, node.Name)
		}
	}
	slices.Sort(admitted)
	switch {
	case len(admitted) == 0:
		return Owner{Status: Lost}
	case len(admitted) == 1 && affinity.Narrow():
		disputed := creator != nil && creator.Name != admitted[0]
		return Owner{Status: Held, Node: admitted[0], Inherited: true, Disputed: disputed}
	}
	// That a wide affinity has one node left does not put the volume there.
	return Owner{Status: Ambiguous, Candidates: admitted}
}

// Made reports whether node made the volume and is still the same place. A new
// machine under an old name may have another topology, which the affinity contradicts.
func Made(pv *model.Volume, node Node) bool {
	return pv.Creator == node.Name && !pv.Affinity.Parse().Contradicts(node.Labels)
}

// MayHold reports whether the PV itself leaves it open that its volume is on node.
// It is for callers that must keep data, and cannot know the other nodes.
func MayHold(pv *model.Volume, node Node) bool {
	if pv.Affinity == "" {
		return pv.Creator == "" || pv.Creator == node.Name
	}
	return Made(pv, node) || pv.Affinity.Parse().Admits(node.Name, node.Labels)
}

// SeenOn corrects o with the nodes that report having the volume. Such a report can
// keep data from being deleted or written off, but never gives a node the right to delete it.
func (o Owner) SeenOn(nodes []string) Owner {
	settled := o.Status == EveryNode || (o.Status == Held && !o.Inherited)
	if settled || len(nodes) == 0 || slices.Equal(nodes, []string{o.Node}) {
		return o
	}
	return Owner{Status: Displaced, Candidates: nodes}
}

// Doubt says why no node will act on a volume, and what to do. It is empty for one that a node holds.
func (o Owner) Doubt(pv *model.Volume) string {
	const finish = "Find the volume and delete it with the driver's tools, and then delete the PV and remove its finalizer."
	switch o.Status {
	case Unknown:
		return "The PV has no node affinity, and does not name a node that exists. " + finish
	case Ambiguous:
		return fmt.Sprintf("The PV does not name a node that exists, and its affinity does not single one out: it admits %s. %s", list(o.Candidates), finish)
	case Lost:
		return "The node that holds the volume no longer exists. If it will not return, delete the PV and remove its finalizer."
	case Displaced:
		return fmt.Sprintf("Volume %s is on %s, but its PV points elsewhere. Run: %s", pv.Handle, list(o.Candidates), AdoptCommand(o.Candidates[0]))
	default:
		return ""
	}
}

// AdoptCommand is the command that gives a node's volumes their PVs back.
func AdoptCommand(node string) string { return "csi-node-provisioner adopt node/" + node }

func list(nodes []string) string {
	switch {
	case len(nodes) == 1:
		return "node " + nodes[0]
	case len(nodes) > 3:
		return fmt.Sprintf("nodes %s and %d more", strings.Join(nodes[:3], ", "), len(nodes)-3)
	}
	return "nodes " + strings.Join(nodes, ", ")
}
