package inspect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/move"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Move is one claim's move to another node, as it is planned or as it stands.
type Move struct {
	Namespace string `json:"namespace"`
	Claim     string `json:"claim"`
	From      string `json:"from,omitempty"`
	To        string `json:"to,omitempty"`
	// Phase is MovePlanned, or one of those in docs/move.md.
	Phase   string `json:"phase"`
	Message string `json:"message,omitempty"`
	// Bytes of TotalBytes have been dealt with in the present pass.
	Bytes          int64 `json:"bytes,omitempty"`
	TotalBytes     int64 `json:"totalBytes,omitempty"`
	BytesPerSecond int64 `json:"bytesPerSecond,omitempty"`

	uid     types.UID
	request string
	// leader is the claim whose annotation asks for this move. That of one claim takes its pod's others along.
	leader string
}

// MovePlanned is the phase of a move that could be asked for.
const MovePlanned = "Planned"

// Succeeded reports whether the claim is on its new node.
func (m Move) Succeeded() bool { return m.Phase == string(model.MoveDone) }

// Ended reports whether there is nothing more to wait for.
func (m Move) Ended() bool { return model.MovePhase(m.Phase).Ended() || m.Refused() }

// Refused reports whether the move cannot start.
func (m Move) Refused() bool { return m.Phase == string(model.MoveRefused) }

func (m Move) ref() *corev1.ObjectReference { return model.ClaimRef(m.Namespace, m.Claim, m.uid) }

func (m Move) refused(why string) Move {
	m.Phase, m.Message = string(model.MoveRefused), why
	return m
}

// moveOf reads a claim's move from its annotations.
func moveOf(c *model.Claim) Move {
	move := c.Move()
	status := move.Status
	if status.Phase.Ended() && !move.Answered() {
		status = model.MoveStatus{}
	}
	return Move{
		Namespace: c.Namespace, Claim: c.Name, From: status.From, To: cmp.Or(status.To, move.Request), Phase: string(cmp.Or(status.Phase, model.MoveQueued)),
		Message: status.Message, Bytes: status.Bytes, TotalBytes: status.Total, BytesPerSecond: status.Rate, uid: c.UID, request: move.Request, leader: c.Name,
	}
}

// asked reports whether a claim's move is under way or waits for its turn.
func asked(c *model.Claim) bool {
	move := c.Move()
	return move.Status.Phase.UnderWay() || (move.Request != "" && !move.Answered())
}

func (s *clusterState) moves() (moves []Move) {
	for _, c := range s.Claims.List() {
		if s.Class(c.Class) != nil && (asked(c) || c.Move().Status.Phase == model.MoveFailed) {
			moves = append(moves, moveOf(c))
		}
	}
	return sorted(moves)
}

func sorted(moves []Move) []Move {
	slices.SortFunc(moves, func(a, b Move) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Claim, b.Claim))
	})
	return moves
}

// PlanClaimMove plans the move of a claim, and of those that must share its node. An empty to lets placement choose.
// A move that has been asked for already comes back as it stands.
func (i *Inspector) PlanClaimMove(ctx context.Context, namespace, name, to string) ([]Move, error) {
	pvc, err := i.client.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	c := model.ClaimOf(pvc)
	driver, err := i.driverOf(ctx, c)
	if err != nil {
		return nil, err
	}
	if c.Volume == "" || driver == "" {
		return []Move{moveOf(c).refused("it is not bound to a CSI volume")}, nil
	}
	s, err := i.load(ctx, driver)
	if err != nil {
		return nil, err
	}
	return s.planMove(ctx, &move.Planner{View: s.View, Sources: i.sources}, c, to)
}

// PlanNodeMove plans the moves that would leave a node with no claim's volume.
func (i *Inspector) PlanNodeMove(ctx context.Context, node, to string) (moves []Move, err error) {
	drivers, err := i.DriversOn(ctx, node)
	if len(drivers) == 0 {
		return nil, cmp.Or(err, fmt.Errorf("no sidecar has sent a heartbeat from node %s", node))
	}
	for _, driver := range drivers {
		s, err := i.load(ctx, driver)
		if err != nil {
			return nil, err
		}
		planner := &move.Planner{View: s.View, Sources: i.sources}
		for _, c := range s.claimsOn(node) {
			if slices.ContainsFunc(moves, func(m Move) bool { return m.uid == c.UID }) {
				continue
			}
			more, err := s.planMove(ctx, planner, c, to)
			if err != nil {
				return nil, err
			}
			moves = append(moves, more...)
		}
	}
	return sorted(moves), nil
}

// claimsOn returns the claims whose volumes are on a node or are leaving it, by name. Ephemeral ones go with their pods.
func (s *clusterState) claimsOn(node string) []*model.Claim {
	ownerOf := s.Owners()
	claims := slices.DeleteFunc(s.Claims.List(), func(c *model.Claim) bool {
		pv, status := s.Volumes.Get(c.Volume), c.Move().Status
		here := pv != nil && s.Origin(pv) != "" && pv.StandsFor() == "" && !c.Ephemeral && ownerOf(pv).Node == node
		return !here && (!status.Phase.UnderWay() || status.From != node || s.Class(c.Class) == nil)
	})
	slices.SortFunc(claims, func(a, b *model.Claim) int { return cmp.Compare(a.Key(), b.Key()) })
	return claims
}

func (s *clusterState) planMove(ctx context.Context, planner *move.Planner, c *model.Claim, to string) ([]Move, error) {
	m := moveOf(c)
	switch under := asked(c) && !m.Ended(); {
	case under && (to == "" || to == m.To):
		return []Move{m}, nil
	case under:
		return []Move{m.refused("it is being moved to " + m.To + " already; cancel that first")}, nil
	}
	m = Move{Namespace: c.Namespace, Claim: c.Name, From: s.NodeOf(c), To: to, Phase: MovePlanned, uid: c.UID, request: cmp.Or(to, names.AnyNode), leader: c.Name}
	if !s.Moves {
		return []Move{m.refused("moves are off, as no coordinator runs with --mover-image and its permissions")}, nil
	}
	plan, err := planner.Plan(ctx, c, m.request)
	if errors.As(err, new(move.Refusal)) {
		return []Move{m.refused(err.Error())}, nil
	} else if err != nil {
		return nil, err
	}
	if len(plan.Claims) == 0 {
		m.Phase, m.Message = string(model.MoveDone), "it is there already"
		return []Move{m}, nil
	}

	for _, pod := range plan.Pods {
		if pod.Spec.NodeName != "" && metav1.GetControllerOfNoCopy(pod) == nil {
			m.Message = fmt.Sprintf("pod %s has no controller, so the move will wait for you to delete it", pod.Name)
		}
	}
	var moves []Move
	m.To, m.leader = plan.To, plan.Claims[0].Name
	for _, member := range plan.Claims {
		planner.Assume(member.Claim, plan.To)
		m.Claim, m.uid, m.From = member.Name, member.UID, member.From
		moves = append(moves, m)
	}
	return moves, nil
}

// RequestMoves asks the coordinator for the planned moves. They go on whatever becomes of the caller.
func (i *Inspector) RequestMoves(ctx context.Context, moves []Move) (errs error) {
	for n, m := range moves {
		if m.Phase != MovePlanned {
			continue
		}
		if moves[n].Phase = string(model.MoveQueued); m.leader == m.Claim {
			errs = errors.Join(errs, i.live().Annotate(ctx, m.ref(), client.Fields{names.MoveTo: m.request, names.MoveStatus: nil}))
		}
	}
	return errs
}

// CancelMoves withdraws the requests behind the moves. One that has been committed is finished all the same.
func (i *Inspector) CancelMoves(ctx context.Context, moves []Move) (errs error) {
	for _, m := range moves {
		claims, err := i.client.CoreV1().PersistentVolumeClaims(m.Namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return fmt.Errorf("list claims: %w", err)
		}
		// The request may be on another claim of the same move.
		var record string
		if n := slices.IndexFunc(claims.Items, func(c corev1.PersistentVolumeClaim) bool { return c.UID == m.uid }); n >= 0 {
			record = model.ClaimOf(&claims.Items[n]).Move().Status.Move
		}
		for n := range claims.Items {
			if c := model.ClaimOf(&claims.Items[n]); c.Move().Request != "" && (c.UID == m.uid || (record != "" && c.Move().Status.Move == record)) {
				errs = errors.Join(errs, i.live().Annotate(ctx, c.Subject(), client.Fields{names.MoveTo: nil}))
			}
		}
	}
	return errs
}

// RefreshMoves brings the moves that have not ended up to date.
func (i *Inspector) RefreshMoves(ctx context.Context, moves []Move) error {
	for n, m := range moves {
		if m.Ended() {
			continue
		}
		leader := m
		if l := slices.IndexFunc(moves, func(other Move) bool { return other.Namespace == m.Namespace && other.Claim == m.leader }); l >= 0 {
			leader = moves[l]
		}
		now, err := i.refreshed(ctx, leader)
		if err != nil {
			return err
		}
		now.Claim, now.uid, now.leader, now.From, now.To = m.Claim, m.uid, m.leader, cmp.Or(m.From, now.From), cmp.Or(now.To, m.To)
		moves[n] = now
	}
	return nil
}

func (i *Inspector) refreshed(ctx context.Context, m Move) (Move, error) {
	c, err := i.live().Claim(ctx, m.ref())
	switch {
	case err != nil:
		return m, err
	case c == nil:
		return Move{Namespace: m.Namespace, Phase: string(model.MoveCanceled), Message: "the claim was deleted"}, nil
	case c.Move().Request != "" || c.Move().Status.Phase.UnderWay():
		return moveOf(c), nil
	}
	// Without a request the status is gone, and only the volume's place says how it ended.
	pv, err := i.live().PV(ctx, c.Volume)
	if pv != nil && model.VolumeOf(pv).Creator == m.To && m.From != m.To {
		return Move{Namespace: m.Namespace, Phase: string(model.MoveDone)}, nil
	}
	return Move{Namespace: m.Namespace, Phase: string(model.MoveCanceled)}, err
}

func (i *Inspector) live() client.Live { return client.Live{API: i.client.CoreV1()} }

// moving explains a claim that the coordinator has answered about a move, unless that is over and done with.
func (q inquiry) moving() (e Explanation, found bool) {
	c, move := q.claim, q.claim.Move()
	status := move.Status
	again := fmt.Sprintf("csi-node-provisioner move pvc/%s -n %s", c.Name, c.Namespace)
	switch {
	case status.Phase.UnderWay():
		e = fine("Moving", "Claim %s is being moved from node %s to node %s. The move is %s, and %s.", c.Name, status.From, status.To, status.Phase, cmp.Or(status.Message, "going on"))
		if q.object.Status.Phase == corev1.ClaimLost {
			e.Advice = "Wait. The claim shows Lost during the last pass, and its data is safe."
		}
	case status.Request != move.Request || (move.Request == "" && c.Volume != ""):
	case status.Phase == model.MoveQueued:
		e = fine("Moving", "Claim %s is queued for a move: %s.", c.Name, cmp.Or(status.Message, "it is about to start"))
	case status.Phase == model.MoveRefused:
		e = stuck("MoveRefused", "Mend that, and the move starts by itself.", "Claim %s cannot be moved: %s.", c.Name, status.Message)
	case status.Phase == model.MoveFailed:
		e = stuck("MoveFailed", fmt.Sprintf("Mend that, and run: %s. To give up, add --cancel.", again),
			"Claim %s is still on node %s, as its move to node %s failed: %s.", c.Name, status.From, status.To, status.Message)
	}
	return e, e.Reason != ""
}

// moveAdvice gives the command that moves a claim to a node, or to any.
func (q inquiry) moveAdvice(c *model.Claim, to string) string {
	advice := fmt.Sprintf("move the volume, with: csi-node-provisioner move pvc/%s -n %s%s", c.Name, c.Namespace, state.When(to != "", " --to "+to))
	if !q.Movable(c) {
		return fmt.Sprintf("%s (which needs --mover-image, and %s=allowed on the class).", advice, names.Move)
	}
	return advice + " (it keeps its data)."
}
