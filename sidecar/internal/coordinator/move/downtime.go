package move

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// downtimeStep is the precision of the times in a move's status.
const downtimeStep = 100 * time.Millisecond

func (r *run) expectDowntime(estimate time.Duration) {
	if estimate > 0 {
		r.status.ExpectedDowntime.Duration = estimate.Truncate(downtimeStep) + downtimeStep
	}
}

// classOf returns an empty class for a claim that has lost its own.
func (r *run) classOf(p part) model.Class {
	if p.claim == nil {
		return model.Class{}
	}
	if class := r.Class(model.ClaimOf(p.claim).Class); class != nil {
		return *class
	}
	return model.Class{}
}

// maxDowntime returns the strictest of the classes' limits, or zero. It is read each time, so that raising it lets a move go on.
func (r *run) maxDowntime() (strictest time.Duration) {
	for _, p := range r.parts {
		if limit := r.classOf(p).MaxDowntime; limit > 0 && (strictest == 0 || limit < strictest) {
			strictest = limit
		}
	}
	return strictest
}

// checkDowntime returns nil if the last pass should fit the limit, or if there is no pod to evict.
func (r *run) checkDowntime(pods []*corev1.Pod) error {
	if len(pods) == 0 {
		return nil
	}
	for _, p := range r.parts {
		if class := r.classOf(p); class.MoveProblem != "" {
			return undo(v1alpha1.Failed, "in class %s, %s", class.Name, class.MoveProblem)
		}
	}
	limit, expected := r.maxDowntime(), r.status.ExpectedDowntime.Duration
	if i := slices.IndexFunc(r.parts, func(p part) bool { return p.OnePass }); i >= 0 && limit > 0 {
		return blockedOn(podOwner, "you to stop pod %s, or to remove %s: claim %s cannot be copied while it runs, so its downtime cannot be foreseen",
			pods[0].Name, names.MaxDowntime, r.parts[i].Claim.Name)
	}
	tooLong := timer{r.try().Name, "downtime"}
	if limit == 0 || expected <= limit {
		r.timers.Delete(tooLong)
		return nil
	}
	if r.timers.Left(tooLong, copyGraces*r.grace) <= 0 {
		return undo(v1alpha1.Failed, "the last pass would take %s, and %s is %s", expected, names.MaxDowntime, limit)
	}
	return waitFor("the last pass to fit in %s of %s: it would take %s", names.MaxDowntime, limit, expected)
}

// checkOverrun returns a setback once the last pass has kept the pods that we evicted down for longer than the limit.
func (r *run) checkOverrun() error {
	if limit := r.maxDowntime(); limit > 0 && r.status.EvictedAt != nil && r.lastPassSoFar() > limit {
		return undo(v1alpha1.Failed, "the last pass overran %s of %s", names.MaxDowntime, limit)
	}
	return nil
}

func (r *run) lastPassSoFar() time.Duration {
	if r.try().LastPassAt == nil {
		return 0
	}
	return time.Since(r.try().LastPassAt.Time)
}
