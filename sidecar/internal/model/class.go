package model

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// A Class is a StorageClass with our annotations read.
type Class struct {
	*storagev1.StorageClass

	AllowsEveryNode bool
	// AffinityByClass leaves the driver's topology keys, which a node that does not exist yet lacks, out of an every-node PV's affinity.
	AffinityByClass bool
	// AffinityByDriver leaves a PV with the topology that the driver reports, even if that admits other nodes.
	AffinityByDriver bool
	// CopiesBetweenNodes lets a clone or restore be made away from its source.
	CopiesBetweenNodes bool
	DeletesOnNodeLoss  bool
	AllowsMoves        bool
	// MaxDowntime bounds the last pass of a move, unless it is zero. ReadsAll has that read even the files whose times have not changed.
	MaxDowntime time.Duration
	ReadsAll    bool
	// OnDrain is empty unless the class says.
	OnDrain                               OnDrain
	MovesWhenFull, MovesWhenUnschedulable bool
	// MoveProblem is set if MaxDowntime or ReadsAll makes no sense. A move is then refused, as it might do what the owner has ruled out.
	MoveProblem string
	// Problems are the annotations that make no sense.
	Problems []string
}

// ClassOf reads a class.
func ClassOf(class *storagev1.StorageClass) *Class {
	class.ManagedFields = nil
	s := readSettings(class.Annotations, names.EveryNode, names.EveryNodeAffinity, names.NodeAffinity, names.SourcePlacement, names.OnNodeLoss,
		names.Move, names.MaxDowntime, names.LastPass, names.OnDrain, names.OnFull, names.OnUnschedulable)
	c := &Class{StorageClass: class}
	c.AllowsEveryNode, _ = s.choice(names.EveryNode, "allowed", "denied")
	c.AffinityByClass, _ = s.choice(names.EveryNodeAffinity, "class", "driver")
	c.AffinityByDriver, _ = s.choice(names.NodeAffinity, "driver", "node")
	c.CopiesBetweenNodes, _ = s.choice(names.SourcePlacement, "any", "source")
	c.DeletesOnNodeLoss, _ = s.choice(names.OnNodeLoss, "delete", "keep")
	c.AllowsMoves, _ = s.choice(names.Move, "allowed", "denied")
	c.readMoveTriggers(&s)
	others := len(s.problems)
	c.MaxDowntime = s.duration(names.MaxDowntime)
	c.ReadsAll, _ = s.choice(names.LastPass, "full", "changed")
	c.MoveProblem = strings.Join(s.problems[others:], "; ")
	c.Problems = s.problems
	return c
}

// Of returns the class if it is driver's, and otherwise nil. c may be nil.
func (c *Class) Of(driver string) *Class {
	if c == nil || c.Provisioner != driver {
		return nil
	}
	return c
}

// ClassesOf drops the classes that are not driver's.
func ClassesOf(driver string, classes []*Class) []*Class {
	return slices.DeleteFunc(classes, func(c *Class) bool { return c.Of(driver) == nil })
}

// Subject returns the class as the subject of an event.
func (c *Class) Subject() *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "storage.k8s.io/v1", Kind: "StorageClass", Name: c.Name, UID: c.UID}
}

// Immediate reports whether claims are placed without waiting for a pod.
func (c *Class) Immediate() bool {
	return c.VolumeBindingMode == nil || *c.VolumeBindingMode == storagev1.VolumeBindingImmediate
}

// NamesClassLabel reports whether the class admits nodes by its own class label.
func (c *Class) NamesClassLabel() bool {
	return topology.Names(c.AllowedTopologies, names.ClassLabel(c.Name))
}

// Guarded reports whether withdrawing our labels keeps new claims off a node.
func (c *Class) Guarded() bool {
	return c.Immediate() || c.NamesClassLabel() || topology.Names(c.AllowedTopologies, names.ReadyLabel(c.Provisioner))
}

// GuardAdvice says how to keep the scheduler away from nodes that cannot serve the class.
func (c *Class) GuardAdvice() string {
	return fmt.Sprintf("add %s to the allowedTopologies of class %s, or turn on capacity tracking "+
		"(--enable-capacity, and storageCapacity in the CSIDriver)", names.ClassLabel(c.Name), c.Name)
}

// RepeatWarning ends the event for a reschedule that nothing makes stick.
func (c *Class) RepeatWarning() string {
	return " The scheduler may choose the same node again; to prevent that, " + c.GuardAdvice() + "."
}

// EveryNodeRefusal says why claim cannot have a volume on every node, or is empty.
func (c *Class) EveryNodeRefusal(claim *Claim) string {
	switch {
	case !c.AllowsEveryNode:
		return fmt.Sprintf("Class %s does not allow a volume on every node. Annotate it with %s=allowed, or remove %s from the claim.",
			c.Name, names.EveryNode, names.EveryNode)
	case claim.Source != nil || claim.Populated:
		return "A volume on every node cannot have a data source, which exists on one node only. Create the claim without it."
	}
	return ""
}

// Admits reports whether allowedTopologies admit a node with these labels,
// granting it the two that we publish for this class. Those steer the
// scheduler; we know the driver's state and room at first hand.
func (c *Class) Admits(nodeLabels map[string]string) bool {
	if topology.Allows(c.AllowedTopologies, nodeLabels) {
		return true
	}
	granted := topology.Segment{names.ReadyLabel(c.Provisioner): "true", names.ClassLabel(c.Name): "true"}
	return topology.Allows(c.AllowedTopologies, granted.Over(nodeLabels))
}
