package sidecar

import (
	"context"
	"fmt"
	"slices"

	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/standalone"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/nudge"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/stall"
)

// addElection has a routed sidecar stand for coordinator if it may, and notice when there is none.
func (n *node) addElection() {
	c := n.config
	co := &coordinator{config: c, clients: n.clients, driver: n.driver.Name, node: c.NodeName, grant: n.grant, metrics: n.metrics}
	co.join(lease.NodeIdentity(c.NodeName), c.Coordinator, n.registry)
	n.coordinator = co
	n.add("election", co.election.Run)

	n.add("election", func(ctx context.Context) {
		for vacant := 0; loop.Pause(ctx, c.HeartbeatInterval); {
			if vacant++; co.election.Held() {
				vacant = 0
			}
			if vacant >= 2 {
				n.events.WarnOnce(events.Node(c.NodeName), names.NoCoordinator,
					"Driver %s has no coordinator, so new claims do not reach their nodes. Run `csi-node-provisioner coordinator` "+
						"with Leases in namespace %s, or give the sidecars --coordinator=true or --routing=false.", n.driver.Name, c.leaseNamespace())
			}
		}
	})
}

// addSelfReliance has an unrouted sidecar do what it can of the coordinator's work.
func (n *node) addSelfReliance() {
	c, sources := n.config, n.clients.sources(n.clients.api)
	if c.ImmediateBinding {
		n.add("bid", standalone.New(standalone.Options{
			Local: n.local, Sources: sources, Writer: n.writer, Spaces: n.room.Spaces,
			BaseDelay: c.ImmediateBaseDelay, MaxDelay: c.ImmediateMaxDelay,
		}).Run)
	}
	n.local.OnOwnClass(func(name string) {
		if class := n.local.Class(name); class != nil {
			class.Announce(n.events)
		}
	})

	copying := n.local.Claims.IndexBy(func(c *state.Claim) string { return c.CopiesFrom() })
	sweeper := datasource.NewSweeper(datasource.SweeperOptions{
		Client: sources, Driver: n.driver.Name, Workers: c.CloningProtectionThreads, Interval: c.SnapshotOrphanSweepInterval,
		InUse: func(s model.Source) bool {
			return copying.Count(s.String()) > 0 ||
				slices.ContainsFunc(n.journal.Entries(), func(e journal.Entry) bool { return e.Source != nil && *e.Source == s })
		},
	})
	read := func(c *state.Claim) *model.Claim {
		if c == nil {
			return nil
		}
		return c.Claim
	}
	n.local.Claims.OnChange(func(old, current *state.Claim) { sweeper.ClaimChanged(read(old), read(current)) })
	n.add("sources", sweeper.Run)
	n.findings = new(loop.NewTask(n.announceFindings, loop.Options{}))
	n.add("findings", n.findings.Run)

	// No pods are in view, so any claim that stays without a node is taken to have one waiting.
	nudger := nudge.New(nudge.Options{
		Claim: func(key string) *model.Claim { return read(n.local.Claims.Get(key)) }, Write: n.writer.Nudge, Backlog: func() time.Duration { return 0 },
		Status: func(c *model.Claim) nudge.Status {
			if class := n.local.Class(c.Class); class != nil && !class.Immediate() && c.Pending() && c.Selected == "" {
				return nudge.SetAside
			}
			return nudge.Done
		},
	})
	n.local.Claims.OnChange(func(old, current *state.Claim) {
		if n.local.Assigned(old) && current != nil && current.Selected == "" {
			nudger.Follow(current.Claim)
		}
	})
	n.add("nudge", nudger.Run)
	n.add("stall", stall.New(stall.Options{
		Grace: c.RescueGrace, Events: n.events, Count: n.metrics.WaitingClaims.Set, WaitsFor: n.waitsFor,
		Claims: func() (all []*model.Claim) {
			for _, c := range n.local.Claims.List() {
				all = append(all, c.Claim)
			}
			return all
		},
	}).Run)
}

// waitsFor is what an unrouted sidecar can tell of a pending claim.
func (n *node) waitsFor(c *model.Claim) string {
	switch class := n.local.Class(c.Class); {
	case c.Provisioner != n.driver.Name || !c.Pending() || c.Populated:
		return ""
	case c.Selected == n.config.NodeName:
		return "node " + c.Selected + " to make its volume, and Kubernetes to bind it"
	case class != nil && class.Immediate():
		return "a node that has room for it"
	}
	return ""
}

// announceFindings is for an unrouted sidecar. It has dropped the PVs of other nodes,
// so it reads them again if it has a volume that one of them may be about.
func (n *node) announceFindings(ctx context.Context) (time.Duration, error) {
	report := n.report()
	strays := sets.New(report.Strays()...)
	matching := cache.New(n.clients.api.CoreV1().PersistentVolumes(), cache.Selector{}, func(object *corev1.PersistentVolume) *model.Volume {
		if pv := model.VolumeOf(object); pv.Driver == n.driver.Name && strays.Has(pv.Handle) {
			return pv
		}
		return nil
	})
	if strays.Len() > 0 {
		if err := matching.Load(ctx); err != nil {
			return 0, fmt.Errorf("list PVs: %w", err)
		}
	}
	var found findings.Findings
	for _, pv := range matching.List() {
		held, err := n.local.Owner(ctx, pv)
		if err != nil {
			return 0, err
		}
		found.Match(n.config.NodeName, pv, held.SeenOn([]string{n.config.NodeName}), strays)
	}
	found.Orphans = sets.List(strays)
	for _, name := range ptr.Deref(report.Audit, model.Audit{}).Missing {
		if pv := n.local.Volumes.Get(name); pv != nil {
			found.Missing = append(found.Missing, pv.Volume)
		}
	}
	found.Announce(n.config.NodeName, n.events, n.metrics)
	return 0, nil
}
