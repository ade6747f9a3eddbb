package model

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// OnDrain is what a volume does to the drain of its node.
type OnDrain string

// The values of names.OnDrain.
const (
	DrainStays OnDrain = "stay"
	DrainHolds OnDrain = "hold"
	DrainMoves OnDrain = "move"
)

// readMoveTriggers reads the annotations that have a class's volumes move by themselves. In doubt, a drain is held.
func (c *Class) readMoveTriggers(s *settings) {
	raw, set := s.annotations[names.OnDrain]
	c.OnDrain = OnDrain(strings.ToLower(strings.TrimSpace(raw)))
	if set && !slices.Contains([]OnDrain{DrainStays, DrainHolds, DrainMoves}, c.OnDrain) {
		s.problems = append(s.problems, fmt.Sprintf("annotation %s is %.64q, but must be %q, %q or %q; drains are held meanwhile",
			names.OnDrain, raw, DrainStays, DrainHolds, DrainMoves))
		c.OnDrain = DrainHolds
	}
	c.MovesWhenFull, _ = s.choice(names.OnFull, "move", "stay")
	c.MovesWhenUnschedulable, _ = s.choice(names.OnUnschedulable, "move", "stay")
	if c.AllowsMoves {
		return
	}
	lacking := func(key string) {
		s.problems = append(s.problems, fmt.Sprintf("annotation %s is move, but nothing is moved without %s: allowed", key, names.Move))
	}
	if c.OnDrain == DrainMoves {
		lacking(names.OnDrain)
		c.OnDrain = DrainHolds
	}
	if c.MovesWhenFull {
		lacking(names.OnFull)
	}
	if c.MovesWhenUnschedulable {
		lacking(names.OnUnschedulable)
	}
	c.MovesWhenFull, c.MovesWhenUnschedulable = false, false
}

// managerKeys are the labels of the nodes that a controller may replace. Cluster API's is an annotation.
var managerKeys = []string{
	"karpenter.sh/nodepool",
	"cluster.x-k8s.io/machine",
	"cloud.google.com/gke-nodepool",
	"eks.amazonaws.com/nodegroup",
	"eks.amazonaws.com/compute-type",
	"kubernetes.azure.com/agentpool",
}

// removalTaints are set by autoscalers that have decided to remove a node.
var removalTaints = []string{"karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"}

// DrainState is what a Node says of its removal.
type DrainState struct {
	// Managed nodes are replaced by a controller, and their disks go with them.
	Managed bool
	// Condemned nodes are being deleted, or have an autoscaler's taint.
	Condemned bool
	// Evicting is names.Draining.
	Evicting bool
	// Allowed is names.Drain. Problem says what is wrong with that annotation, or is empty.
	Allowed bool
	Problem string
}

func drainStateOf(node *corev1.Node) DrainState {
	s := readSettings(node.Annotations, names.Drain)
	state := DrainState{Condemned: node.DeletionTimestamp != nil}
	state.Allowed, _ = s.choice(names.Drain, "allowed", "held")
	if _, mistaken := node.Labels[names.Drain]; mistaken {
		s.checkLabels(map[string]string{names.Drain: ""})
	}
	state.Problem = strings.Join(s.problems, "; ")
	_, state.Evicting = node.Annotations[names.Draining]
	state.Managed = slices.ContainsFunc(managerKeys, func(key string) bool { return node.Labels[key] != "" || node.Annotations[key] != "" })
	for _, taint := range node.Spec.Taints {
		state.Condemned = state.Condemned || slices.Contains(removalTaints, taint.Key)
	}
	return state
}

// Closed reports whether the node may be about to be drained.
func (n *Node) Closed() bool { return n.Cordoned || n.Drain.Condemned }

// Leaving reports whether the node is known to be being drained. A cordon alone does not tell.
func (n *Node) Leaving() bool { return n.Drain.Condemned || (n.Cordoned && n.Drain.Evicting) }

// An IdlePod is a blocker or a placeholder.
type IdlePod struct {
	*corev1.ObjectReference
	// Subject is names.IdleFor.
	Role, Subject, Node, Image string
	// Running pods hold a drain. Ended ones never will again.
	Running, Ended, Terminating bool
}

// IdlePodOf reads one of our idle pods.
func IdlePodOf(pod *corev1.Pod) *IdlePod {
	return &IdlePod{
		ObjectReference: &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID},
		Role:            intern(pod.Labels[names.IdleLabel]),
		Subject:         pod.Annotations[names.IdleFor],
		Node:            pod.Spec.NodeName,
		Image:           intern(pod.Spec.Containers[0].Image),
		Running:         pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil,
		Ended:           pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed,
		Terminating:     pod.DeletionTimestamp != nil,
	}
}
