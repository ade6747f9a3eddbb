package relocate

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/move"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A verdict is what a claim is to show, and whether it needs a VolumeMove.
type verdict struct {
	status model.MoveStatus
	ask    bool
	// refused is the move that must go before there can be another, or nil.
	refused *v1alpha1.VolumeMove
}

func askedBy(c *model.Claim) string { return string(c.UID) + " " + c.Move().Request }

// decide goes by a claim's moves, its PV, which may be nil, and that PV's node.
func decide(c *model.Claim, moves []*v1alpha1.VolumeMove, pv *model.Volume, node string) verdict {
	slices.SortFunc(moves, func(a, b *v1alpha1.VolumeMove) int {
		return cmp.Or(lastChange(b).Compare(lastChange(a)), cmp.Compare(a.Name, b.Name))
	})
	shown := c.Move().Status
	v := verdict{}
	current := cmp.Or(
		find(moves, func(m *v1alpha1.VolumeMove) bool { return m.Status.Phase.UnderWay() }),
		find(moves, func(m *v1alpha1.VolumeMove) bool { return m.Status.Phase.Waiting() }))
	if current != nil {
		v.status = statusOf(c, current)
	}
	if current != nil && current.Status.Phase == "" && shown.Phase == v1alpha1.Refused {
		v.status = shown // It is being asked for again, and will most likely get the same answer.
	}
	own := find(moves, func(m *v1alpha1.VolumeMove) bool { return m.Annotations[names.AskedBy] == askedBy(c) })

	switch {
	case current == nil && pv != nil && pv.MovedBy() != "":
		v.status = shown // That move has no VolumeMove, or its end has yet to show.
	case c.Volume == "":
		return decideUnbound(c, moves, current, v)
	case c.Move().Request != "":
		return decideRequest(c, own, current, node, v)
	case current == nil && len(moves) > 0 && leftUndone(moves[0]):
		v.status = statusOf(c, moves[0])
	}
	return v
}

// leftUndone reports whether a move that has ended is still of concern. Whoever makes a VolumeMove sees it refused, but nobody watches a class's.
func leftUndone(m *v1alpha1.VolumeMove) bool {
	unseen := m.Status.Phase == v1alpha1.Refused && m.Annotations[names.Automatic] != ""
	return unseen || (m.Status.Phase == v1alpha1.Failed && !m.Spec.Cancel)
}

func decideRequest(c *model.Claim, own, current *v1alpha1.VolumeMove, node string, v verdict) verdict {
	shown := c.Move().Status
	arrived := shown.Phase.Committed() && shown.Request == c.Move().Request && shown.To == node
	switch {
	case own != nil && current != nil:
	case own != nil && own.Status.Phase == v1alpha1.Refused:
		v.ask, v.refused = true, own
	case own != nil:
		v.status = statusOf(c, own)
	case c.Move().Answered() || c.Terminating:
		v.status = shown
	case current == nil && arrived:
		v.status = model.MoveStatus{Phase: v1alpha1.Done, Request: shown.Request, From: shown.From, To: shown.To}
	default:
		v.ask = true
	}
	return v
}

// decideUnbound is for a clone or restore, which the router queues for a move by its status.
func decideUnbound(c *model.Claim, moves []*v1alpha1.VolumeMove, current *v1alpha1.VolumeMove, v verdict) verdict {
	queued := c.Pending() && c.Source != nil && c.Selected != "" && c.Move().Status.To == c.Selected
	switch {
	case current != nil && (current.Spec.To == c.Selected || !queued):
	case current != nil:
		v.status = c.Move().Status // The move to its earlier node is being undone.
	case queued:
		v.ask = true
		v.refused = find(moves, func(m *v1alpha1.VolumeMove) bool { return m.Spec.To == c.Selected })
	}
	return v
}

func find(moves []*v1alpha1.VolumeMove, match func(*v1alpha1.VolumeMove) bool) *v1alpha1.VolumeMove {
	if i := slices.IndexFunc(moves, match); i >= 0 {
		return moves[i]
	}
	return nil
}

func lastChange(m *v1alpha1.VolumeMove) time.Time {
	return ptr.Deref(m.Status.CompletedAt, m.CreationTimestamp).Time
}

// statusOf returns a move's status as a claim shows it.
func statusOf(c *model.Claim, m *v1alpha1.VolumeMove) model.MoveStatus {
	s := m.Status
	status := model.MoveStatus{
		Phase: cmp.Or(s.Phase, v1alpha1.Queued), Request: c.Move().Request, Move: m.Name,
		From: s.From, To: cmp.Or(s.To, move.Target(m)), Message: fmt.Sprintf("%.600s", s.Message), Actor: s.Actor, Pod: s.Pod,
		Bytes: s.Progress.Bytes, Total: s.Progress.TotalBytes, Rate: s.Progress.BytesPerSecond,
		ExpectedDowntime: s.ExpectedDowntime, Downtime: ptr.Deref(s.Downtime, metav1.Duration{}),
	}
	if s.Phase.UnderWay() && s.AdvancedAt != nil {
		status.Advanced = s.AdvancedAt.Unix()
	}
	if s.Try != nil {
		for _, v := range s.Try.Volumes {
			if v.Claim != nil && v.Claim.UID == c.UID {
				status.From = v.From
			}
		}
	}
	return status
}
