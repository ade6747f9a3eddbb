package diagnosis

import (
	"fmt"
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// WaitsFor says what an unbound claim of the driver's is waiting for. It returns ""
// for any other, and for one that may rightly wait for ever, as for its first pod.
func WaitsFor(v *state.View, c *model.Claim) string {
	ours := c.Provisioner == v.Driver || v.Class(c.Class) != nil
	switch {
	case c.Bound, c.Terminating, !ours:
		return ""
	case c.Move().Status.Phase.UnderWay() && v.Moves:
		return ""
	case c.Volume != "":
		return "PV " + c.Volume + ", which it names, to exist and be free"
	}
	if hold := v.OldVolumeHold(c); hold != nil {
		return hold.For
	}
	nodeState := v.NodeState(c.Selected)
	switch {
	case c.Populated && v.Helper(c) != nil, nodeState == placement.Foreign:
		return ""
	case c.Selected == "" && !v.Immediate(c):
		return waitsForScheduler(v, c)
	case c.Provisioner == "":
		return "kube-controller-manager to ask the driver for a volume"
	case c.Populated:
		return "the populator of its data source"
	case c.EveryNode:
		return "a first node to make its copy"
	case c.Selected == "":
		return "a node to be chosen"
	case nodeState != placement.Serving:
		return fmt.Sprintf("node %s (%s)", c.Selected, nodeState)
	case c.Route == "":
		return fmt.Sprintf("its source or its pod's other claims, before it is sent to node %s", c.Selected)
	}
	return fmt.Sprintf("node %s to make its volume, and Kubernetes to bind it", c.Selected)
}

// waitsForScheduler is WaitsFor for a late-binding claim that has no node yet.
func waitsForScheduler(v *state.View, c *model.Claim) string {
	pods := slices.DeleteFunc(v.PodsMounting(c.Key()), func(pod *model.Pod) bool { return pod.Gated })
	switch {
	case len(pods) == 0:
		return ""
	case pods[0].Node != "":
		return fmt.Sprintf("a node to be selected, which the scheduler does not do as pod %s sets nodeName", pods[0].Name)
	}
	return "the scheduler to select a node for pod " + pods[0].Name
}
