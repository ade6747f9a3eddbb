package sidecar

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// buildElection has a sidecar stand for coordinator if it may, and notice when there is none.
func (n *node) buildElection(context.Context) (runner, error) {
	c := n.config
	co := &coordinator{
		config: c, clients: n.clients, driver: n.driver.Name, node: c.NodeName, grant: n.grant,
		metrics: n.metrics, events: n.events, self: events.Node(c.NodeName),
	}
	co.join(lease.NodeIdentity(c.NodeName), c.Coordinator, n.registry)
	n.coordinator = co
	stagger := func() time.Duration { return rand.N(co.election.Spread() + 1) }
	n.local.Claims.Stagger, n.local.Volumes.Stagger = stagger, stagger
	return func(ctx context.Context) { loop.All(ctx, co.election.Run, n.followRouting) }, nil
}

// followRouting warns while there is no coordinator. If that is because Leases are refused, or if a coordinator
// could not tell that this node is ours, the sidecar does without one for as long as that lasts.
func (n *node) followRouting(ctx context.Context) {
	const patience = 2 // In heartbeats.
	election := n.coordinator.election
	misses := 0
	for loop.Pause(ctx, n.config.HeartbeatInterval) {
		answered, refusal := n.heartbeat.Outcome()
		heard := answered && refusal == nil
		recognizable := heard || n.grant.Allows(rbac.LabelNodes)
		if election.Held() && recognizable {
			misses = 0
			n.resumeRouting()
			continue
		}
		misses++
		if err := election.Refusal(); err != nil {
			n.warnOfNoCoordinator("This sidecar cannot become the coordinator, and does without one meanwhile: %v.", err)
		}
		if n.routed && misses >= patience {
			n.missCoordinator(refusal)
		}
	}
}

func (n *node) resumeRouting() {
	if !n.routed {
		n.leasesRefused.Store(false)
		n.stop(startOver("a coordinator can route to this node again"))
	}
}

// missCoordinator acts for a node that counts on a coordinator, and that none routes to.
func (n *node) missCoordinator(heartbeatRefusal error) {
	election := n.coordinator.election
	switch {
	case heartbeatRefusal != nil || election.Refusal() != nil:
		n.leasesRefused.Store(true)
		n.stop(startOver("Leases are refused, so no coordinator can route to this node"))
	case !election.Held():
		n.warnOfNoCoordinator("Driver %s has no coordinator, so new claims do not reach their nodes. Run `csi-node-provisioner coordinator` "+
			"with Leases in namespace %s, or give the sidecars --coordinator=true or --routing=false.", n.driver.Name, n.config.leaseNamespace())
	}
}

func (n *node) warnOfNoCoordinator(format string, args ...any) {
	n.events.WarnOnce(events.Node(n.config.NodeName), names.NoCoordinator, format, args...)
}
