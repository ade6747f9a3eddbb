package retain

import (
	"context"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/idle"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kept"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// releaseLag is how long a node must have had no reason to be held. A PV and the node's report of it do not arrive together.
	releaseLag = 2 * time.Second
	// startTime is how long a blocker may take to run before its node counts as at risk.
	startTime = time.Minute
)

func (r *Retainer) followBlockers() {
	r.Idle.All.OnEach(func(pod *model.IdlePod) {
		if pod.Role == names.Blocker {
			r.nodes.Add(pod.Node)
		}
	})
	r.Idle.Budgets.OnEach(func(budget *idle.Budget) { r.nodes.Add(budget.Node) })
}

// syncHold gives a node a blocker for as long as it has a reason to be held.
func (r *Retainer) syncHold(ctx context.Context, node *model.Node) (time.Duration, error) {
	if node.Drain.Problem != "" {
		r.Events.WarnOnce(events.Node(node.Name), names.InvalidAnnotation, "Its %s.", node.Drain.Problem)
	}
	if node.Drain.Evicting && !node.Closed() {
		unmark := client.Fields{"resourceVersion": node.ResourceVersion, "annotations": client.Fields{names.Draining: nil}}
		if err := client.Failure(client.Merge(ctx, r.Nodes, node.Name, client.Fields{"metadata": unmark}), "annotate node "+node.Name); err != nil {
			return 0, err
		}
	}
	hold := r.census.HoldOn(node)
	if r.Idle == nil {
		r.noteRisk(node.Name, hold.Lasting())
		return 0, nil
	}
	blocked := r.Idle.Blocker(node.Name) != nil || r.Idle.Budget(node.Name) != nil
	if hold.Lasting() || (blocked && hold.Count() > 0) {
		r.unheld.Delete(node.Name)
		r.announce(node, hold)
		return r.block(ctx, node.Name)
	}
	if !blocked {
		r.forgetHold(node.Name)
		return 0, nil
	}
	// A sidecar that is down cannot report the volumes without a PV, for which a managed node is held.
	if node.Drain.Managed && !node.Drain.Allowed && !r.knowsAll(node.Name) {
		r.announce(node, hold)
		return loop.ResyncPeriod, nil
	}
	if left := r.unheld.Left(node.Name, releaseLag); left > 0 && !node.Drain.Allowed {
		return left, nil
	}
	if node.Closed() && r.Idle.Blocker(node.Name) != nil {
		r.Events.Normal(events.Node(node.Name), names.DrainReleased, "Driver %s no longer holds the drain.", r.View.Driver)
	}
	return 0, r.unblock(ctx, node.Name)
}

func (r *Retainer) block(ctx context.Context, node string) (time.Duration, error) {
	blocker := r.Idle.Blocker(node)
	if blocker != nil && blocker.Running && r.Idle.Budget(node) != nil {
		r.starting.Delete(node)
		r.noteRisk(node, false)
		return 0, nil
	}
	late := r.starting.Left(node, startTime) <= 0
	r.noteRisk(node, late)
	err := r.mendBlocker(ctx, node, blocker)
	switch {
	case client.Rejected(err):
		r.Events.WarnOnce(events.Node(node), names.DrainNotHeld, "A drain would not wait for this node's data, as its blocker is refused: %v", err)
	case late && blocker != nil:
		r.Events.WarnOnce(events.Node(node), names.DrainNotHeld,
			"A drain may not wait for this node's data, as its blocker does not run. See: kubectl describe pod %s -n %s", blocker.Name, blocker.Namespace)
	}
	return loop.ResyncPeriod, err
}

// mendBlocker never replaces one that runs, even for a new image: a drain could slip through the gap.
func (r *Retainer) mendBlocker(ctx context.Context, node string, blocker *model.IdlePod) error {
	useless := blocker != nil && !blocker.Running && (blocker.Ended || blocker.Terminating || blocker.Image != r.Idle.Image)
	if !useless {
		return r.Idle.Block(ctx, node)
	}
	// A kubelet that is shutting down fails each new pod at once.
	if err := r.replacements.Check(node); err != nil {
		return err
	}
	r.replacements.Count(node)
	return r.Idle.Remove(ctx, blocker)
}

func (r *Retainer) unblock(ctx context.Context, node string) error {
	r.forgetHold(node)
	if r.Idle == nil {
		return nil
	}
	return r.Idle.Unblock(ctx, node)
}

func (r *Retainer) forgetHold(node string) {
	r.unheld.Delete(node)
	r.starting.Delete(node)
	r.noteRisk(node, false)
	r.Metrics.HeldDrains.DeleteLabelValues(node)
}

func (r *Retainer) noteRisk(node string, atRisk bool) {
	if atRisk {
		r.Metrics.UnheldNodes.WithLabelValues(node).Set(1)
	} else {
		r.Metrics.UnheldNodes.DeleteLabelValues(node)
	}
}

// announce says what holds a node, once that may be keeping a drain waiting.
func (r *Retainer) announce(node *model.Node, hold kept.Hold) {
	if !node.Closed() {
		r.Metrics.HeldDrains.DeleteLabelValues(node.Name)
		return
	}
	r.Metrics.HeldDrains.WithLabelValues(node.Name).Set(1)
	drain := diagnosis.DrainOf(r.View, node, hold, true)
	r.Events.WarnOnce(events.Node(node.Name), names.DrainHeld, "%s %s", drain.Cause, drain.Advice)
}
