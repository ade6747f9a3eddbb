package model

import (
	"cmp"
	"encoding/json"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A MovePhase says how far a move has come. Records and annotations hold it, so no value may change.
type MovePhase string

// Before a move has begun.
const (
	MoveQueued  MovePhase = "Queued"
	MoveRefused MovePhase = "Refused"
)

// The phases of a move that is under way, in their order. The write of MoveSwitching is the commit.
// From any phase before it, a move can go to MoveReverting.
const (
	MovePreparing MovePhase = "Preparing"
	MoveCopying   MovePhase = "Copying"
	MoveEvicting  MovePhase = "Evicting"
	MoveFencing   MovePhase = "Fencing"
	MoveSyncing   MovePhase = "Syncing"
	MoveSwitching MovePhase = "Switching"
	MoveRetiring  MovePhase = "Retiring"
	MoveReverting MovePhase = "Reverting"
)

// The ends of a move.
const (
	MoveDone     MovePhase = "Done"
	MoveFailed   MovePhase = "Failed"
	MoveCanceled MovePhase = "Canceled"
)

// Ended reports whether the request has had its answer.
func (p MovePhase) Ended() bool { return p == MoveDone || p == MoveFailed || p == MoveCanceled }

// UnderWay reports whether a move has begun and not ended.
func (p MovePhase) UnderWay() bool {
	return p != "" && p != MoveQueued && p != MoveRefused && !p.Ended()
}

// A MoveStatus is what a claim shows of its move. Tenants can write it, so no step that bears on data goes by it.
type MoveStatus struct {
	Phase MovePhase `json:"phase"`
	// Request is the value of names.MoveTo that this answers.
	Request string `json:"request,omitempty"`
	// Move names the move's record.
	Move    string `json:"move,omitempty"`
	From    string `json:"from,omitempty"`
	To      string `json:"to,omitempty"`
	Message string `json:"message,omitempty"`
	// Bytes of Total have been dealt with in the present pass, at Rate bytes a second.
	Bytes int64 `json:"bytes,omitempty"`
	Total int64 `json:"total,omitempty"`
	Rate  int64 `json:"rate,omitempty"`
}

// A Move is a claim's request to move, and the answer so far. Either may be empty.
type Move struct {
	// Request is a node's name or names.AnyNode.
	Request string
	Status  MoveStatus
}

// Answered reports whether the request has ended. It is made anew by changing it, or by removing it and setting it again.
func (m Move) Answered() bool { return m.Status.Phase.Ended() && m.Status.Request == m.Request }

// maxMoveText bounds what is read of the annotations.
const maxMoveText = 4 << 10

func moveOf(request, status string) *Move {
	if request == "" && status == "" {
		return nil
	}
	m := &Move{Request: fmt.Sprintf("%.*s", validation.DNS1123SubdomainMaxLength+1, request)}
	if len(status) > maxMoveText || json.Unmarshal([]byte(status), &m.Status) != nil {
		m.Status = MoveStatus{} // The coordinator writes it again.
	}
	return m
}

// Move returns what the claim says of a move.
func (c *Claim) Move() Move { return ptr.Deref(c.move, Move{}) }

// A Staging asks a node for a volume on behalf of another claim. It counts only on claims in our own namespace.
type Staging struct {
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	UID       types.UID `json:"uid"`
	// Filled asks for a copy of that claim's data source, and not for an empty volume.
	Filled bool `json:"filled,omitempty"`
}

// Claim refers to the claim that the volume is for.
func (s Staging) Claim() *corev1.ObjectReference { return ClaimRef(s.Namespace, s.Name, s.UID) }

// moveMarks are a PV's annotations of the same names. Few PVs have any.
type moveMarks struct{ movedBy, standsFor, retired string }

func moveMarksOf(pv *corev1.PersistentVolume) *moveMarks {
	marks := moveMarks{pv.Annotations[names.MovedBy], pv.Annotations[names.StandsFor], pv.Annotations[names.Retired]}
	if marks == (moveMarks{}) {
		return nil
	}
	return &marks
}

// MovedBy names the move that the PV is part of, or is empty.
func (v *Volume) MovedBy() string { return ptr.Deref(v.marks, moveMarks{}).movedBy }

// StandsFor names the PV whose data a move's own PV holds or held. It is empty for any other.
func (v *Volume) StandsFor() string { return ptr.Deref(v.marks, moveMarks{}).standsFor }

// RetiredFrom returns the key of the claim that has moved away from the volume, while that waits to be deleted.
func (v *Volume) RetiredFrom() string { return ptr.Deref(v.marks, moveMarks{}).retired }

// Lineage is the name that a PV shares with those that stand for it in moves.
func (v *Volume) Lineage() string { return cmp.Or(v.StandsFor(), v.Name) }
