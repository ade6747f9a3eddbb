package survey

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A Move is one claim's move to another node, as it is planned or as it stands.
type Move struct {
	Namespace string `json:"namespace"`
	Claim     string `json:"claim"`
	From      string `json:"from,omitempty"`
	To        string `json:"to,omitempty"`
	// Phase is "Planned", or one of those in docs/move.md.
	Phase   string `json:"phase"`
	Message string `json:"message,omitempty"`
	// Bytes of TotalBytes have been dealt with in the present pass.
	Bytes          int64 `json:"bytes,omitempty"`
	TotalBytes     int64 `json:"totalBytes,omitempty"`
	BytesPerSecond int64 `json:"bytesPerSecond,omitempty"`
	// ExpectedDowntime is what the last pass should add to a restart of the pods. Downtime is how long they were down in all.
	ExpectedDowntime metav1.Duration `json:"expectedDowntime,omitzero"`
	Downtime         metav1.Duration `json:"downtime,omitzero"`
	// Plan is set only for a move that is Planned.
	Plan *MovePlan `json:"plan,omitempty"`
}

// A MovePlan is what a move will do to one claim.
type MovePlan struct {
	// Bytes is the size of the new volume.
	Bytes int64 `json:"bytes"`
	// LivePass says that the bulk is copied while the pods run.
	LivePass bool `json:"livePass"`
	// MaxDowntime is the class's limit on the last pass.
	MaxDowntime metav1.Duration `json:"maxDowntime,omitzero"`
	// Pods are evicted, and Budgets allow no eviction of them now.
	Pods    []string `json:"pods,omitempty"`
	Budgets []string `json:"budgets,omitempty"`
	// Snapshots counts those that stay behind, and keep the old volume.
	Snapshots int `json:"snapshots,omitempty"`
}

func (p *MovePlan) String() string {
	if p == nil {
		return ""
	}
	lines := []string{"", Size(p.Bytes) + ", copied while its pods run"}
	if !p.LivePass {
		lines[1] = Size(p.Bytes) + ", all copied while its pods are down"
	}
	if len(p.Pods) > 0 {
		lines = append(lines, "evicts pod "+strings.Join(p.Pods, ", "))
	}
	if limit := p.MaxDowntime.Duration; limit > 0 && len(p.Pods) > 0 {
		lines = append(lines, "only once the last pass is expected to take at most "+limit.String())
	}
	for _, budget := range p.Budgets {
		lines = append(lines, "waits for budget "+budget+", which allows no eviction now; deleting the pod lets the move go on")
	}
	if p.Snapshots > 0 {
		lines = append(lines, "leaves "+model.Count(p.Snapshots, "snapshot")+" behind, and the old volume with that")
	}
	return strings.Join(lines, "\n  ")
}

// Succeeded reports whether the claim is on its new node.
func (m Move) Succeeded() bool { return m.Phase == string(v1alpha1.Done) }

// Ended reports whether there is nothing more to wait for.
func (m Move) Ended() bool { return v1alpha1.Phase(m.Phase).Ended() }

// Refused reports whether the move cannot start.
func (m Move) Refused() bool { return m.Phase == string(v1alpha1.Refused) }

// MoveOf reads a claim's move from its annotations.
func MoveOf(c *model.Claim) Move {
	move := c.Move()
	status := move.Status
	if status.Phase.Ended() && status.Request != move.Request {
		status = model.MoveStatus{}
	}
	return Move{
		Namespace: c.Namespace, Claim: c.Name, From: status.From,
		To: cmp.Or(status.To, move.Request), Phase: string(cmp.Or(status.Phase, v1alpha1.Queued)),
		Message: status.Message, Bytes: status.Bytes, TotalBytes: status.Total, BytesPerSecond: status.Rate,
		ExpectedDowntime: status.ExpectedDowntime, Downtime: status.Downtime,
	}
}

// MoveAsked reports whether a claim's move is under way or waits for its turn.
func MoveAsked(c *model.Claim) bool {
	move := c.Move()
	return move.Status.Phase.UnderWay() || (move.Status.Phase == v1alpha1.Queued && c.Volume != "") || (move.Request != "" && !move.Answered())
}

// OpenMoves returns the moves that are asked for or under way, and those that failed.
func (s *State) OpenMoves() (moves []Move) {
	for _, c := range s.Claims.List() {
		phase := c.Move().Status.Phase
		if s.Class(c.Class) != nil && (MoveAsked(c) || phase == v1alpha1.Failed || phase == v1alpha1.Refused) {
			moves = append(moves, MoveOf(c))
		}
	}
	slices.SortFunc(moves, Move.Compare)
	return moves
}

// Compare orders moves by their claims' namespaces and names.
func (m Move) Compare(other Move) int {
	return cmp.Or(cmp.Compare(m.Namespace, other.Namespace), cmp.Compare(m.Claim, other.Claim))
}

// String renders the move as one line.
func (m Move) String() string {
	line := oneLine(fmt.Sprintf("%s/%s  %s → %s  %s", m.Namespace, m.Claim, cmp.Or(m.From, "?"), cmp.Or(m.To, "?"), m.Phase))
	switch {
	case m.TotalBytes > 0 && m.BytesPerSecond > 0:
		left := time.Duration(float64(m.TotalBytes-m.Bytes)/float64(m.BytesPerSecond)) * time.Second
		return fmt.Sprintf("%s  %s %s of %s, %s/s, %s left%s",
			line, Bar(m.Bytes, m.TotalBytes-m.Bytes), Size(m.Bytes), Size(m.TotalBytes), Size(m.BytesPerSecond), left, m.whyAgain())
	case m.Message != "":
		line += ": " + oneLine(m.Message)
	}
	return line + m.downtime() + m.Plan.String()
}

// whyAgain returns the note that a move adds to its message once its progress has gone back to zero.
func (m Move) whyAgain() string {
	if _, note, found := strings.Cut(m.Message, " ("); found {
		return " (" + oneLine(note)
	}
	return ""
}

// Surprising reports whether a plan has something that should be said even to someone who has not asked for it.
func (p *MovePlan) Surprising() bool {
	return p != nil && (p.Snapshots > 0 || len(p.Budgets) > 0 || (!p.LivePass && len(p.Pods) > 0))
}

func (m Move) downtime() string {
	switch {
	case m.Downtime.Duration > 0:
		return fmt.Sprintf(" (down for %s)", m.Downtime.Duration)
	case m.ExpectedDowntime.Duration > 0 && !m.Ended():
		return fmt.Sprintf(" (expect a restart and %s more of downtime)", m.ExpectedDowntime.Duration)
	}
	return ""
}
