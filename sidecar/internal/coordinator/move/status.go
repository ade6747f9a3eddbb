package move

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
)

// maxTries bounds how often one move starts over.
const maxTries = 3

var errUnsaved = errors.New("the move's status was not written")

// save writes the status, if it has changed. After an error the run must end, as it is ahead of what is stored.
func (r *run) save(ctx context.Context) error {
	if equality.Semantic.DeepEqual(r.status, r.stored) {
		return nil
	}
	describe(r.move)
	if err := r.ledger.save(ctx, r.move); err != nil {
		return fmt.Errorf("%w: %w", errUnsaved, err)
	}
	r.stored = r.status.DeepCopy()
	return nil
}

// now is as precise as a stored time is.
func now() *metav1.Time { return new(metav1.Now().Rfc3339Copy()) }

func (r *run) enter(next v1alpha1.Phase) {
	r.status.Phase = next
	r.status.Message = ""
	r.status.Actor, r.status.Pod = "", ""
	r.status.Progress = v1alpha1.Progress{}
	r.status.AdvancedAt = now()
	r.status.Deadline = new(metav1.NewTime(r.status.AdvancedAt.Add(r.patience())))
}

// finish ends the try, and with it the move unless that is to start over.
func (r *run) finish(ctx context.Context) error {
	try := r.try()
	outcome, why := try.Outcome, try.Why
	if outcome == v1alpha1.Queued && len(r.status.Setbacks)+1 >= maxTries {
		outcome = v1alpha1.Failed
	}
	if outcome == v1alpha1.Queued {
		r.status.Setbacks = append(r.status.Setbacks, setbackOf(r.status))
		r.status.EvictedAt = nil
		r.status.ExpectedDowntime = metav1.Duration{}
	}
	settle(r.move, outcome, why)
	if err := r.save(ctx); err != nil {
		return err
	}
	for _, t := range r.timers.Keys() {
		if t.try == try.Name {
			r.timers.Delete(t)
		}
	}
	return nil
}

func setbackOf(status *v1alpha1.VolumeMoveStatus) v1alpha1.Setback {
	s := v1alpha1.Setback{Node: status.To, Message: status.Try.Why}
	for _, v := range status.Try.Volumes {
		if v.DataBytes > 0 {
			s.DataBytes = map[string]int64{v.Claim.Name: v.DataBytes}
		}
	}
	return s
}

// settle puts a move in a phase that has no try: Queued, or one of the ends.
func settle(move *v1alpha1.VolumeMove, phase v1alpha1.Phase, message string) {
	status := &move.Status
	status.Phase = phase
	status.Message = message
	status.Actor, status.Pod = "", ""
	status.Deadline = nil
	status.Progress = v1alpha1.Progress{}
	status.Try = nil
	if phase.Ended() {
		status.CompletedAt = now()
	}
	describe(move)
}

// describe brings a move's condition into line with its phase.
func describe(move *v1alpha1.VolumeMove) {
	status := &move.Status
	status.Message = fmt.Sprintf("%.1000s", status.Message)
	succeeded := metav1.Condition{
		Type: v1alpha1.ConditionSucceeded, Status: metav1.ConditionUnknown,
		Reason: string(status.Phase), Message: status.Message, ObservedGeneration: move.Generation,
	}
	if status.Phase == v1alpha1.Done {
		succeeded.Status = metav1.ConditionTrue
	} else if status.Phase.Ended() {
		succeeded.Status = metav1.ConditionFalse
	}
	meta.SetStatusCondition(&status.Conditions, succeeded)
}

// calledOff says why a move is no longer wanted, or returns "".
func calledOff(move *v1alpha1.VolumeMove) string {
	switch {
	case move.DeletionTimestamp != nil:
		return "it was deleted"
	case move.Spec.Cancel:
		return "it was called off"
	}
	return ""
}
