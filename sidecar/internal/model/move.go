package model

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A MoveStatus is what a claim shows of its move. Tenants can write it, so no step that bears on data goes by it.
type MoveStatus struct {
	Phase v1alpha1.Phase `json:"phase"`
	// Request is the value of names.MoveTo that this answers.
	Request string `json:"request,omitempty"`
	// Move names the VolumeMove.
	Move    string `json:"move,omitempty"`
	From    string `json:"from,omitempty"`
	To      string `json:"to,omitempty"`
	Message string `json:"message,omitempty"`
	// Actor is who must act for the move to go on.
	Actor string `json:"actor,omitempty"`
	// Pod is the one whose end the move waits for. Advanced is when it last made progress, in Unix seconds.
	Pod      string `json:"pod,omitempty"`
	Advanced int64  `json:"advanced,omitempty"`
	// Bytes of Total have been dealt with in the present pass, at Rate bytes a second.
	Bytes int64 `json:"bytes,omitempty"`
	Total int64 `json:"total,omitempty"`
	Rate  int64 `json:"rate,omitempty"`
	// ExpectedDowntime and Downtime are as in the VolumeMove.
	ExpectedDowntime metav1.Duration `json:"expectedDowntime,omitzero"`
	Downtime         metav1.Duration `json:"downtime,omitzero"`
}

// A Move is a claim's request to move, and the answer so far. Either may be empty.
type Move struct {
	// Request is a node's name or names.AnyNode.
	Request string
	Status  MoveStatus
}

// Answered reports whether the request has ended. It is made anew by changing it, or by removing it and setting it again.
// One that is refused stays open.
func (m Move) Answered() bool {
	return m.Status.Phase.Ended() && m.Status.Phase != v1alpha1.Refused && m.Status.Request == m.Request
}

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

// moveMarks are a PV's annotations of the same names, and those that make no sense. Few PVs have any.
type moveMarks struct {
	movedBy, standsFor, retired, vouchFor string
	problems                              []string
	// remade is when the PV was created, if it replaces another.
	remade time.Time
}

func moveMarksOf(pv *corev1.PersistentVolume) *moveMarks {
	s := readSettings(pv.Annotations, names.EveryNode, names.ConfirmDelete)
	marks := moveMarks{pv.Annotations[names.MovedBy], pv.Annotations[names.StandsFor], pv.Annotations[names.Retired], pv.Annotations[names.VouchFor], s.problems, time.Time{}}
	if pv.Annotations[names.Replaces] != "" {
		marks.remade = pv.CreationTimestamp.Time
	}
	if cmp.Or(marks.movedBy, marks.standsFor, marks.retired, marks.vouchFor) == "" && marks.remade.IsZero() && marks.problems == nil {
		return nil
	}
	return new(marks)
}

// Problems returns the PV's annotations that make no sense.
func (v *Volume) Problems() []string { return ptr.Deref(v.marks, moveMarks{}).problems }

// MovedBy names the move that the PV is part of, or is empty.
func (v *Volume) MovedBy() string { return ptr.Deref(v.marks, moveMarks{}).movedBy }

// StandsFor names the PV whose data a move's own PV holds or held. It is empty for any other.
func (v *Volume) StandsFor() string { return ptr.Deref(v.marks, moveMarks{}).standsFor }

// RetiredFrom returns the key of the claim that has moved away from the volume, while that waits to be deleted.
func (v *Volume) RetiredFrom() string { return ptr.Deref(v.marks, moveMarks{}).retired }

// VouchFor returns the UIDs of the PVs whose deletion waits for this PV's node to vouch for its volume.
func (v *Volume) VouchFor() []string { return strings.Fields(ptr.Deref(v.marks, moveMarks{}).vouchFor) }

// RemadeAt returns when the PV took the place of another of its name, or zero.
func (v *Volume) RemadeAt() time.Time { return ptr.Deref(v.marks, moveMarks{}).remade }

// Lineage is the name that a PV shares with those that stand for it in moves.
func (v *Volume) Lineage() string { return cmp.Or(v.StandsFor(), v.Name) }

// Fence returns a node affinity that no node can meet.
func Fence() *corev1.VolumeNodeAffinity {
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{
			{Key: names.FenceLabel, Operator: corev1.NodeSelectorOpExists},
			{Key: names.FenceLabel, Operator: corev1.NodeSelectorOpDoesNotExist},
		},
	}}}}
}

func isFenced(pv *corev1.PersistentVolume) bool {
	affinity := pv.Spec.NodeAffinity
	if affinity == nil || affinity.Required == nil {
		return false
	}
	return slices.ContainsFunc(affinity.Required.NodeSelectorTerms, func(term corev1.NodeSelectorTerm) bool {
		return len(term.MatchExpressions) > 0 && term.MatchExpressions[0].Key == names.FenceLabel
	})
}
