package move

import (
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
)

// A move's patience, in multiples of --rescue-grace.
const (
	// downtimeGraces is for whatever keeps a pod down.
	downtimeGraces = 2
	// outageGraces is for a node that is out of service, as in an upgrade.
	outageGraces = 4
	// copyGraces is for movers while the pod runs.
	copyGraces = 10
	// slowGraces is for a driver to make a volume, and for a pod to get Ready.
	slowGraces = 20
)

// Those who may have to act for a move to go on.
const (
	podOwner = "the pod's owner"
	admin    = "an admin"
)

// errAgain ends a step that has written something, and wants to look at the result at once.
var errAgain = errors.New("waiting for a write to take effect")

// A waiting error says what a step waits for.
type waiting struct {
	what string
	// actor is empty if the wait should end by itself.
	actor string
	// pod, unless empty, is one that the actor could delete.
	pod string
	// until is how long a pod may rightly take to stop.
	until time.Time
}

func (w waiting) Error() string { return "waiting for " + w.what }

func waitFor(format string, args ...any) error { return waiting{what: fmt.Sprintf(format, args...)} }

func blockedOn(actor, format string, args ...any) error {
	return waiting{what: fmt.Sprintf(format, args...), actor: actor}
}

func blockedOnPod(pod, format string, args ...any) error {
	return waiting{what: fmt.Sprintf(format, args...), actor: podOwner, pod: pod}
}

// A setback is the error that has a move undone.
type setback struct {
	outcome v1alpha1.Phase
	why     string
}

func (s setback) Error() string { return s.why }

func undo(outcome v1alpha1.Phase, format string, args ...any) error {
	return setback{outcome, fmt.Sprintf(format, args...)}
}

// retry has a move undone and made again. One that has evicted its pods fails instead, so that they are not stopped over and over.
func (r *run) retry(format string, args ...any) error {
	if r.status.EvictedAt != nil {
		return undo(v1alpha1.Failed, format, args...)
	}
	return undo(v1alpha1.Queued, format, args...)
}

// patience is how long the present phase may go without progress.
func (r *run) patience() time.Duration {
	switch phase := r.status.Phase; {
	case phase == v1alpha1.Preparing, phase == v1alpha1.Retiring:
		return slowGraces * r.grace
	case r.try().Fenced || !r.undoable():
		return downtimeGraces * r.grace
	}
	return copyGraces * r.grace
}

// judge gives whatever has stopped a step a deadline or an actor. Past the deadline it returns a setback, if the move can still be undone.
func (r *run) judge(cause error) error {
	if errors.As(cause, new(setback)) {
		return cause
	}
	status := r.status
	status.Message = cause.Error()
	if r.undoable() && r.try().Fenced && client.Rejected(cause) {
		return undo(v1alpha1.Failed, "%v", cause)
	}
	w, _ := errors.AsType[waiting](cause)
	status.Pod = w.pod
	if w.actor != "" && (!r.undoable() || !r.try().Fenced) {
		status.Actor, status.Deadline = w.actor, nil
		return cause
	}
	if status.Actor != "" && r.undoable() {
		status.AdvancedAt = now() // Someone has acted.
	}

	since := status.AdvancedAt.Time
	if w.until.After(since) {
		since = w.until
	}
	deadline := since.Add(r.patience())
	switch {
	case time.Now().Before(deadline):
		status.Actor, status.Deadline = "", new(metav1.NewTime(deadline))
	case r.undoable():
		return undo(v1alpha1.Failed, "it made no progress for %s: %v", r.patience(), cause)
	default:
		status.Actor, status.Deadline = admin, nil
	}
	return cause
}

// overdue reports whether the present phase has gone without progress for so long.
func (r *run) overdue(limit time.Duration) bool { return time.Since(r.status.AdvancedAt.Time) >= limit }
