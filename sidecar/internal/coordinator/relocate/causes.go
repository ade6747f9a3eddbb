package relocate

import (
	"context"
	"slices"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// A situation is a bound claim with all that could have its class move it.
type situation struct {
	claim *model.Claim
	pv    *model.Volume
	class *model.Class
	node  *model.Node
	// report is the node's, and is empty unless the node serves.
	report model.Report
	// unschedulable says that the scheduler has found no node for a pod of the claim.
	unschedulable bool
}

// drained reports whether the node is being drained, or its cordon keeps a pod down.
func (s situation) drained() bool {
	return s.drainStands() && (s.node.Leaving() || s.unschedulable)
}

// drainStands reports whether a drain that has begun may still be going on.
func (s situation) drainStands() bool {
	return s.class.OnDrain == model.DrainMoves && s.node.Closed() && !s.node.Drain.Allowed
}

// full reports whether the claim asks to grow by more than its node has free.
func (s situation) full() bool {
	free := s.report.Space[s.claim.Class].Free
	if !s.class.MovesWhenFull || !s.claim.NeedsResize() || free == nil {
		return false
	}
	// The PV has the new size once the driver has made room, or once only kubelet is left to try.
	has := s.pv.Bytes
	if s.claim.Change().KubeletError != "" {
		has = s.claim.Capacity
	}
	return s.claim.Bytes-has > max(*free, 0)
}

// stranded reports whether a pod cannot run although its volume's node is well.
func (s situation) stranded() bool {
	well := s.report.State == model.Ready && !s.node.NotReady && !s.node.Closed() && !placement.HasConditionTaint(s.node)
	return s.class.MovesWhenUnschedulable && s.unschedulable && well
}

// stands reports whether there is still the reason for a move.
func (s situation) stands(reason string) bool {
	switch reason {
	case v1alpha1.ReasonDrain:
		return s.drainStands()
	case v1alpha1.ReasonFull:
		return s.class.MovesWhenFull && s.claim.NeedsResize()
	}
	return s.class.MovesWhenUnschedulable && s.unschedulable
}

// situationOf returns false for a claim that no class could move, or that is between two nodes.
func (f *Follower) situationOf(c *model.Claim) (s situation, found bool) {
	if c == nil || !c.Bound || c.Terminating || c.Ephemeral {
		return s, false
	}
	s = situation{claim: c, pv: f.View.Volumes.Get(c.Volume), class: f.View.Class(c.Class)}
	if s.pv == nil || s.class == nil || s.pv.EveryNode || s.pv.StandsIn() || s.pv.BeingReplaced() {
		return s, false
	}
	if s.node = f.View.Nodes.Get(f.View.NodeOf(c)); s.node == nil {
		return s, false
	}
	if h := f.View.Heartbeat(s.node.Name); h != nil && f.View.LifeLeft(h) > 0 {
		s.report = h.Report
	}
	s.unschedulable = slices.ContainsFunc(f.View.PodsOf(c), func(pod *model.Pod) bool { return pod.Unschedulable })
	return s, true
}

// reasonToMove returns one of a VolumeMove's, or else how soon there may be one.
func (f *Follower) reasonToMove(ctx context.Context, s situation) (reason string, again time.Duration, err error) {
	if s.drained() {
		return v1alpha1.ReasonDrain, 0, nil
	}
	// The node's report may be from before the driver made room.
	fullFor := f.lasted(s, v1alpha1.ReasonFull, s.full(), f.Grace/3)
	if s.full() && fullFor <= 0 {
		return v1alpha1.ReasonFull, 0, nil
	}
	strandedFor := f.lasted(s, v1alpha1.ReasonUnschedulable, s.stranded(), 2*f.Grace)
	if !s.stranded() || strandedFor > 0 {
		return "", loop.Sooner(max(fullFor, 0), max(strandedFor, 0)), nil
	}
	if f.Off != "" {
		return v1alpha1.ReasonUnschedulable, 0, nil // It only gets an event.
	}
	// The pod may be waiting for something that no move would get it.
	obstacle, err := f.Planner.ObstacleAt(ctx, s.claim, s.node.Name)
	if obstacle == "" {
		return "", 0, err
	}
	return v1alpha1.ReasonUnschedulable, 0, nil
}

// lasted returns how much longer a cause that holds must last. It is zero for one that does not hold.
func (f *Follower) lasted(s situation, reason string, holds bool, patience time.Duration) time.Duration {
	if !holds {
		f.causes.Delete(cause{s.claim.Key(), reason})
		return 0
	}
	return f.causes.Left(cause{s.claim.Key(), reason}, patience)
}
