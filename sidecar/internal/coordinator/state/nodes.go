package state

import (
	"fmt"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// Heartbeat returns a node's last heartbeat, or nil if it never sent one.
func (v *View) Heartbeat(node string) *model.Heartbeat { return v.heartbeatOf.Any(node) }

// NodeState says how the driver is served on a node.
func (v *View) NodeState(node string) placement.NodeState {
	h := v.Heartbeat(node)
	switch {
	case v.Nodes.Get(node) == nil:
		return placement.NoNode
	case h == nil && v.Registrations.Get(node) != nil && v.labelledReady(node):
		return placement.Unheard
	case h == nil && v.Registrations.Get(node) != nil:
		return placement.Foreign
	case h == nil:
		return placement.NoDriver
	case h.State == model.Stopped:
		return placement.Stopped
	case v.LifeLeft(h) <= 0:
		return placement.Silent
	case h.State == model.Failing:
		return placement.Failing
	case h.State != model.Ready:
		return placement.DriverAway
	}
	return placement.Serving
}

// labelledReady reports whether a node has the ready label, and that is no promise of an autoscaler's.
func (v *View) labelledReady(name string) bool {
	node := v.Nodes.Get(name)
	return node != nil && node.Labels[names.ReadyLabel(v.Driver)] != "" && !node.Starting(v.Driver)
}

// Routable reports whether a node has shown that it runs our sidecar, by a heartbeat or by its label.
func (v *View) Routable(node string) bool { return v.Heartbeat(node) != nil || v.labelledReady(node) }

// UnheardAdvice says why a running sidecar's heartbeats may be missing.
func UnheardAdvice(leaseNamespace string) string {
	return "Look for a HeartbeatRefused event on the Node, and check that the sidecar keeps its Lease in namespace " + leaseNamespace + "."
}

// Candidate returns what placement needs to know about a node.
func (v *View) Candidate(node *model.Node) placement.Candidate {
	c := placement.Candidate{Node: node, NodeState: v.NodeState(node.Name)}
	if h := v.Heartbeat(node.Name); h != nil {
		c.Report = h.Report
	}
	if r := v.Registrations.Get(node.Name); r != nil {
		c.Drivers = r.Drivers
		c.MaxVolumes = r.MaxVolumes
	}
	return c
}

// LabelsOn returns the driver's labels on a node, each mapped to nil as in a patch that removes them.
func (v *View) LabelsOn(node *model.Node) client.Fields {
	ours := []string{names.ReadyLabel(v.Driver)}
	for _, class := range v.OwnClasses() {
		ours = append(ours, names.ClassLabel(class.Name))
	}
	found := client.Fields{}
	for _, key := range ours {
		if _, set := node.Labels[key]; set {
			found[key] = nil
		}
	}
	return found
}

// Twin returns the first by name of the other nodes whose driver reports the same topology as h's, or "".
func (v *View) Twin(h *model.Heartbeat) (first string) {
	for _, other := range v.inSegment.Get(h.Segment.String()) {
		if other.Node == h.Node || v.Nodes.Get(other.Node) == nil {
			continue
		}
		if first == "" || other.Node < first {
			first = other.Node
		}
	}
	return first
}

// Admitter returns a function that reports whether an affinity admits a node,
// or will once kubelet has labelled the node with its driver's topology.
func (v *View) Admitter(affinity model.Affinity) func(*model.Node) bool {
	admits := affinity.Parse().Admits
	return func(node *model.Node) bool { return admits(node.Name, v.ownerNode(node).Labels) }
}

// TwinWarning says what is wrong with two nodes reporting one topology.
func TwinWarning(h *model.Heartbeat, twin string) string {
	return fmt.Sprintf("Nodes %s and %s both report the topology %s, so the scheduler cannot tell their capacity or their volumes apart. "+
		"Have the driver report a key whose value is unique to each node.", h.Node, twin, h.Segment)
}

// AnyLeaving reports whether some node is being drained.
func (v *View) AnyLeaving() bool { return !v.leaving.Empty() }
