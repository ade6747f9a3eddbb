package v1alpha1

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A VolumeMove takes the volumes of some claims to another node, with their data.
// It belongs in the coordinator's namespace.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Claim-Namespace",type=string,JSONPath=`.spec.namespace`
// +kubebuilder:printcolumn:name="Claim",type=string,JSONPath=`.spec.claims[0]`
// +kubebuilder:printcolumn:name="From",type=string,JSONPath=`.status.from`
// +kubebuilder:printcolumn:name="To",type=string,JSONPath=`.status.to`
// +kubebuilder:printcolumn:name="Phase",type=string,JSONPath=`.status.phase`
// +kubebuilder:printcolumn:name="Progress",type=string,JSONPath=`.status.progress.summary`
// +kubebuilder:printcolumn:name="Expected",type=string,JSONPath=`.status.expectedDowntime`,priority=1
// +kubebuilder:printcolumn:name="Downtime",type=string,JSONPath=`.status.downtime`,priority=1
// +kubebuilder:printcolumn:name="Message",type=string,JSONPath=`.status.message`,priority=1
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=`.metadata.creationTimestamp`
type VolumeMove struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec VolumeMoveSpec `json:"spec"`
	// +optional
	Status VolumeMoveStatus `json:"status,omitzero"`
}

// A VolumeMoveList is a list of moves.
//
// +kubebuilder:object:root=true
type VolumeMoveList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []VolumeMove `json:"items"`
}

// A VolumeMoveSpec says what is to be moved.
//
// +kubebuilder:validation:XValidation:rule="has(self.from) == has(oldSelf.from) && has(self.to) == has(oldSelf.to) && has(self.reason) == has(oldSelf.reason)",message="only cancel can be changed"
type VolumeMoveSpec struct {
	// Namespace is that of the claims.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="only cancel can be changed"
	Namespace string `json:"namespace"`
	// Claims end on one node. The others that must share their node go along.
	// +kubebuilder:validation:MinItems=1
	// +kubebuilder:validation:MaxItems=32
	// +kubebuilder:validation:items:MaxLength=512
	// +listType=atomic
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="only cancel can be changed"
	Claims []string `json:"claims"`
	// From, if set, is the node to leave. The move is done if the claims have left it by the time of its turn.
	// +kubebuilder:validation:MaxLength=512
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="only cancel can be changed"
	From string `json:"from,omitempty"`
	// To is the node to move to. By default it is the suitable node with the most free space.
	// +kubebuilder:validation:MaxLength=512
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="only cancel can be changed"
	To string `json:"to,omitempty"`
	// Reason says why. Moves for a Drain start before all others.
	// +kubebuilder:validation:MaxLength=256
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="only cancel can be changed"
	Reason string `json:"reason,omitempty"`
	// Cancel undoes the move, unless it has been committed.
	Cancel bool `json:"cancel,omitempty"`
}

// The reasons that we give.
const (
	ReasonRequested = "Requested"
	ReasonDrain     = "Drain"
	ReasonClone     = "Clone"
	// A move for ReasonFull must give the volumes the sizes that their claims ask for.
	ReasonFull          = "Full"
	ReasonUnschedulable = "Unschedulable"
)

// ConditionSucceeded is Unknown until a move has ended. Its reason is the phase.
const ConditionSucceeded = "Succeeded"

// A VolumeMoveStatus is all the state of a move.
type VolumeMoveStatus struct {
	Phase Phase `json:"phase,omitempty"`
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
	// Message says what the move waits for, or why it ended as it did.
	Message string `json:"message,omitempty"`
	// Driver is the CSI driver whose coordinator has taken the move up.
	Driver string `json:"driver,omitempty"`
	From   string `json:"from,omitempty"`
	To     string `json:"to,omitempty"`
	// NeedsNode says that the move has not begun because no node suits.
	NeedsNode bool `json:"needsNode,omitempty"`
	// Progress is that of the present pass.
	// +optional
	Progress Progress `json:"progress,omitzero"`

	// AdvancedAt is when the move last made progress.
	AdvancedAt *metav1.Time `json:"advancedAt,omitempty"`
	// Deadline is when the move gives up waiting. One that is under way has either a deadline or an actor.
	Deadline *metav1.Time `json:"deadline,omitempty"`
	// Actor is who must act for the move to go on.
	Actor string `json:"actor,omitempty"`
	// Pod is set along with Actor, if deleting that pod would let the move go on.
	Pod string `json:"pod,omitempty"`
	// EvictedAt is when the first pod was evicted.
	EvictedAt *metav1.Time `json:"evictedAt,omitempty"`
	// ExpectedDowntime is what the last pass should add to a restart of the pods, once a live pass has measured that.
	// +optional
	ExpectedDowntime metav1.Duration `json:"expectedDowntime,omitzero"`
	// LastPass is how long the last pass took.
	LastPass *metav1.Duration `json:"lastPass,omitempty"`
	// Downtime is the time from the eviction until the pods were Ready on the new node.
	Downtime *metav1.Duration `json:"downtime,omitempty"`
	// CompletedAt is when the move ended. It is deleted a day later.
	CompletedAt *metav1.Time `json:"completedAt,omitempty"`

	// Setbacks are what the earlier tries ran into.
	// +listType=atomic
	Setbacks []Setback `json:"setbacks,omitempty"`
	// Try is the coordinator's record of the present try.
	Try *Try `json:"try,omitempty"`
}

// Progress is how far a pass has come.
type Progress struct {
	Summary        string `json:"summary,omitempty"`
	Bytes          int64  `json:"bytes,omitempty"`
	TotalBytes     int64  `json:"totalBytes,omitempty"`
	BytesPerSecond int64  `json:"bytesPerSecond,omitempty"`
	// Work changes for as long as the movers do anything, even if no byte arrives.
	Work int64 `json:"work,omitempty"`
}

// A Setback is a try that was undone, and made again.
type Setback struct {
	Node    string `json:"node"`
	Message string `json:"message"`
	// DataBytes is what the claims' volumes were found to hold, by claim.
	DataBytes map[string]int64 `json:"dataBytes,omitempty"`
}

// A Try is one run through the phases.
type Try struct {
	// Name starts the names of all that the try creates, and marks its PVs.
	Name string `json:"name"`
	// +listType=atomic
	Volumes []Volume `json:"volumes"`
	// Attempt numbers the pairs of movers, so that no mover of an earlier one can pass for this one's.
	Attempt int `json:"attempt,omitempty"`
	// Failures counts the attempts that failed.
	Failures int `json:"failures,omitempty"`
	// LastFailure is why the latest of them did.
	LastFailure string `json:"lastFailure,omitempty"`
	// InUse says that a pod has been seen to have one of the old volumes.
	InUse bool `json:"inUse,omitempty"`
	// LastPassAt is when the last pass began.
	LastPassAt *metav1.MicroTime `json:"lastPassAt,omitempty"`
	// Fenced says that the claims' PVs may have been replaced.
	Fenced bool `json:"fenced,omitempty"`
	// Outcome is the phase that the try ends in. Queued has it made again.
	Outcome Phase `json:"outcome,omitempty"`
	// Why is the message that it ends with.
	Why string `json:"why,omitempty"`
}

// A Volume is one claim's part in a try.
type Volume struct {
	Claim *corev1.ObjectReference `json:"claim"`
	From  string                  `json:"from"`
	// Bytes is the size that the new volume is asked for with.
	Bytes int64 `json:"bytes,omitempty"`
	// Room is the most data that the target has space for, or zero if that is not known.
	Room int64 `json:"room,omitempty"`
	// DataBytes is what the volume was found to hold, if that was more than Room.
	DataBytes int64 `json:"dataBytes,omitempty"`
	Block     bool  `json:"block,omitempty"`
	// OnePass volumes are not copied while the workload runs.
	OnePass bool `json:"onePass,omitempty"`
	// Retain is the policy of a claim that has no PV yet.
	Retain bool `json:"retain,omitempty"`
	// Target names the new volume's own PV, once that is bound.
	Target string `json:"target,omitempty"`
	// Original is the claim's PV for the old volume. A clone or restore that is moved before it binds has none.
	// +kubebuilder:validation:Schemaless
	// +kubebuilder:validation:Type=object
	// +kubebuilder:pruning:PreserveUnknownFields
	Original *corev1.PersistentVolume `json:"original,omitempty"`
	// Next is the claim's PV for the new volume, from the commit on.
	// +kubebuilder:validation:Schemaless
	// +kubebuilder:validation:Type=object
	// +kubebuilder:pruning:PreserveUnknownFields
	Next *corev1.PersistentVolume `json:"next,omitempty"`
}
