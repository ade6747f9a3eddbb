package route

import (
	"slices"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/nudge"
)

func (r *Router) newNudger() *nudge.Nudger {
	return nudge.New(nudge.Options{
		Claim: r.View.Claims.Get, Status: r.podStatus, Write: r.Writer.Nudge,
		Backlog: func(namespace string) time.Duration {
			untried, _ := r.View.Backlog(namespace)
			return time.Duration(untried) * perWaitingPod
		},
	})
}

// lostNode reports whether a change took a claim from its node. A late-binding claim
// is handed to its driver only once it has a node, so one that is first seen
// without was rescheduled earlier.
func (r *Router) lostNode(old, current *model.Claim) bool {
	if current == nil || current.Provisioner != r.View.Driver || !current.Pending() {
		return false
	}
	if old == nil {
		return current.Selected == ""
	}
	leftNode := old.Selected != "" && old.Selected != current.Selected
	blankRemoved := old.BlankSelection && !current.BlankSelection
	return leftNode || blankRemoved
}

func (r *Router) podStatus(c *model.Claim) nudge.Status {
	pods := r.View.PodsOf(c)
	awaitsScheduler := c.Pending() && c.Selected == "" && !r.View.Immediate(c)
	unseenPod := awaitsScheduler && !r.View.SeePods
	nudgedFirst := func(other *model.Claim) bool { return other.Name < c.Name && r.nudger.Follows(other) }
	switch {
	case len(pods) == 0 && !unseenPod:
		return nudge.Done
	case len(pods) > 0 && slices.ContainsFunc(r.View.Mounted(pods[0]), nudgedFirst):
		return nudge.Done // One write wakes the pod, and a second would conflict with the scheduler's.
	case slices.ContainsFunc(pods, r.underWay), r.StandingBy():
		return nudge.Busy
	}
	return nudge.SetAside
}

// underWay reports whether the scheduler has a pod in hand, or one of its volumes is being made.
func (r *Router) underWay(pod *model.Pod) bool {
	return !pod.Unschedulable || slices.ContainsFunc(r.View.Mounted(pod), func(c *model.Claim) bool {
		return c.Pending() && (c.Selected != "" || r.View.Immediate(c))
	})
}
