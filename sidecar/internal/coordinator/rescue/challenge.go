package rescue

import (
	"slices"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// answerTime is how long a sidecar has to put back what was withdrawn.
const answerTime = 3 * time.Second

// A challenge is the withdrawal of a silent node's labels and capacity. A sidecar that runs,
// and only cannot write its Lease, answers by putting them back. It is then left to its work.
type challenge struct {
	sent  time.Time
	round int
	// nodeVersion is the version that the labels were removed from, if they were.
	nodeVersion string
	capacities  []*model.Capacity
	// answeredAt is when the answer was first seen.
	answeredAt time.Time
}

// answered reports whether a node advertises anything that is newer than the challenge.
func (r *Rescuer) answered(name string, ch challenge) bool {
	if ch.sent.IsZero() {
		return r.View.NodeState(name) == placement.Unheard
	}
	node := r.View.Nodes.Get(name)
	labelled := ch.nodeVersion != "" && len(r.labelsOn(node)) > 0 && node.ResourceVersion != ch.nodeVersion
	return labelled || slices.ContainsFunc(r.capacitiesOf(name), func(c *model.Capacity) bool {
		return !slices.ContainsFunc(ch.capacities, func(withdrawn *model.Capacity) bool { return withdrawn.UID == c.UID })
	})
}

// spare returns how long to leave a node alone because it has answered, or zero. It may have died
// since, so it is challenged again when one of its claims is overdue, but each time after longer.
func (r *Rescuer) spare(node string) time.Duration {
	ch, _ := r.challenges.Get(node)
	if !r.answered(node, ch) {
		return 0
	}
	if ch.answeredAt.IsZero() {
		ch.answeredAt = time.Now()
		r.challenges.Set(node, ch)
	}
	// The heartbeat of a node that has only just started, or returned, may still be on its way.
	if left := answerTime - time.Since(ch.answeredAt); left > 0 {
		return left
	}
	r.Events.WarnOnce(events.Node(node), names.HeartbeatMissing,
		"The sidecar on this node runs, but its heartbeats do not arrive. The node keeps its claims, but is given no Immediate ones. %s",
		state.UnheardAdvice(r.View.LeaseNamespace))
	if overdue, next := r.overdue(node); len(overdue) == 0 {
		return loop.Sooner(next, loop.ResyncPeriod)
	}
	return max(r.Grace<<min(ch.round, 4)/2-time.Since(ch.answeredAt), 0)
}
