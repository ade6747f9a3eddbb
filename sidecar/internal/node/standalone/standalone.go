// Package standalone is what a sidecar can do of the coordinator's work where there is none.
// It sees every claim and PV of the cluster go by, but no pod and no other node's heartbeat.
package standalone

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/nudge"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// reminder is the pace at which the cause of a warning is looked at again.
const reminder = 10 * time.Minute

// Options are a Sidecar's dependencies.
type Options struct {
	Local   *state.View
	Journal *journal.Journal
	Sources datasource.Client
	Writer  *client.Writer
	Events  *events.Recorder
	Metrics *metrics.Cluster
	// Report is what the node's heartbeat would say, and Spaces the part of it about capacity.
	Report func() model.Report
	Spaces func() map[string]model.FreeSpace
	Serves model.Operations
	// Bid turns on bidding for Immediate claims. The longest wait before a bid
	// starts at BaseDelay, and doubles up to MaxDelay while bids collide.
	Bid                 bool
	BaseDelay, MaxDelay time.Duration
	// Grace is how long a claim or a Released PV may wait before that is worth a warning.
	Grace         time.Duration
	SweepWorkers  int
	SweepInterval time.Duration
}

// A Sidecar stands in for the coordinator on one node.
type Sidecar struct {
	Options
	// Findings is to be kicked when Report has news of orphaned or missing volumes.
	Findings loop.Task
	// unowned times the Released PVs that still exist.
	unowned loop.Timers[types.UID]
	runs    []func(context.Context)
}

// Scope has the server send every claim and PV, and keeps those that this node may have to act on.
func Scope(node string, segment topology.Segment) state.Scope {
	// The Node may not be known yet.
	self := owner.Node{Name: node, Labels: segment.Over(map[string]string{corev1.LabelHostname: node})}
	return state.Scope{
		Claim: func(c *state.Claim) bool {
			c.Gang = nil                                                           // Nobody would correct a stale list.
			forFinalizer := c.CopiesFrom() != "" || (c.Protected && c.Terminating) // That of a data source.
			return forFinalizer || boundWithProblems(c)
		},
		Volume: func(pv *state.Volume) bool {
			mayBeHere := pv.Creator == node || owner.MayHold(pv.Volume, self) // The hostname label may not be the node's name.
			return mayBeHere || pv.EveryNode || pv.NeedsDelete()
		},
	}
}

// New returns a stand-in that follows o.Local.
func New(o Options) *Sidecar {
	s := &Sidecar{Options: o}
	s.Findings = loop.NewTask(s.announceFindings, loop.Options{})
	stalls := &findings.Stalls{Grace: o.Grace, Events: o.Events, Count: o.Metrics.WaitingClaims.Set, WaitsFor: s.waitsFor, Claims: s.claims}
	s.runs = append(s.runs,
		s.Findings.Run, stalls.Run, s.sweeper().Run, s.nudger().Run,
		s.volumes().Run, s.announcements().Run, s.unmodified().Run, s.annotations().Run,
	)
	if o.Bid {
		s.runs = append(s.runs, newBidder(o).Run)
	}
	return s
}

// Run works until ctx ends.
func (s *Sidecar) Run(ctx context.Context) { loop.All(ctx, s.runs...) }

func modelOf(c *state.Claim) *model.Claim {
	if c == nil {
		return nil
	}
	return c.Claim
}

func (s *Sidecar) claims() (all []*model.Claim) {
	for _, c := range s.Local.Claims.List() {
		all = append(all, c.Claim)
	}
	return all
}

// announcements warns of classes, and of this node's pending claims, that make no sense.
func (s *Sidecar) announcements() *loop.Loop[string] {
	claims := loop.New(s.announceClaim, loop.Options{})
	claims.Resync(func() []string { return s.Local.Claims.Keys(s.pendingHere) })
	s.Local.Claims.OnChange(func(_, current *state.Claim) {
		if s.pendingHere(current) {
			claims.Add(current.Key())
		}
	})
	s.Local.OnOwnClass(func(name string) {
		if class := s.Local.Class(name); class != nil {
			findings.AnnounceClass(s.Events, class)
		}
	})
	return claims
}

func (s *Sidecar) pendingHere(c *state.Claim) bool {
	if c == nil || !c.Pending() {
		return false
	}
	return c.Selected == s.Local.NodeName || (c.Selected == "" && c.EveryNode)
}

func (s *Sidecar) announceClaim(_ context.Context, key string) (time.Duration, error) {
	if c := s.Local.Claims.Get(key); c != nil {
		findings.AnnounceClaim(s.Events, c.Claim, s.Local.Driver.Name, s.Local.Class(c.Class))
	}
	return 0, nil
}

// unmodified warns of new attributes that nobody takes up.
func (s *Sidecar) unmodified() *loop.Loop[string] {
	claims := loop.New(s.announceUnmodified, loop.Options{})
	s.Local.Claims.OnChange(func(_, current *state.Claim) {
		if awaitsModify(current) {
			claims.AddAfter(current.Key(), findings.ModifyGrace)
		}
	})
	return claims
}

func awaitsModify(c *state.Claim) bool {
	return c != nil && c.Needs.Overlaps(model.Modify) && !c.ModifyBegun
}

func (s *Sidecar) announceUnmodified(ctx context.Context, key string) (time.Duration, error) {
	c := s.Local.Claims.Get(key)
	if !awaitsModify(c) {
		return 0, nil
	}
	if pv := s.Local.Volumes.Get(c.Volume); pv != nil && pv.EveryNode {
		findings.AnnounceUnmodified(s.Events, c.Claim, "")
		return 0, nil
	}
	pv, err := s.Local.HeldVolume(ctx, c)
	if pv != nil && !s.Serves.Overlaps(model.Modify) {
		findings.AnnounceUnmodified(s.Events, c.Claim, s.Local.NodeName)
	}
	return 0, err
}

// volumes removes the finalizer of an every-node PV that is switched to Retain. It also warns if no
// node is going to delete a Released volume, after giving its owner the grace to do that.
func (s *Sidecar) volumes() *loop.Loop[string] {
	volumes := loop.New(s.syncVolume, loop.Options{})
	s.Local.Volumes.OnChange(func(old, current *state.Volume) {
		if volumeDue(current) {
			volumes.Add(current.Name)
		} else if old != nil {
			s.unowned.Delete(old.UID)
		}
	})
	return volumes
}

func volumeDue(pv *state.Volume) bool {
	switch {
	case pv == nil:
		return false
	case pv.EveryNode:
		return pv.NeedsFinalizerRemoved()
	}
	return pv.NeedsDelete()
}

func (s *Sidecar) syncVolume(ctx context.Context, name string) (time.Duration, error) {
	pv := s.Local.Volumes.Get(name)
	if !volumeDue(pv) {
		return 0, nil
	}
	if pv.EveryNode {
		return 0, s.Local.Live.SetFinalizer(ctx, pv.Volume, false)
	}
	if left := s.unowned.Left(pv.UID, s.Grace); left > 0 {
		return left, nil
	}
	held, err := s.Local.Owner(ctx, pv.Volume)
	if err == nil {
		findings.AnnounceUnowned(s.Events, pv.Volume, held)
	}
	return reminder, err
}

func (s *Sidecar) sweeper() *datasource.Sweeper {
	copying := s.Local.Claims.IndexBy(func(c *state.Claim) string { return c.CopiesFrom() })
	sweeper := datasource.NewSweeper(datasource.SweeperOptions{
		Client: s.Sources, Driver: s.Local.Driver.Name, Workers: s.SweepWorkers, Interval: s.SweepInterval,
		InUse: func(source model.Source) bool {
			return copying.Count(source.String()) > 0 ||
				slices.ContainsFunc(s.Journal.Entries(), func(e journal.Entry) bool { return e.Source != nil && *e.Source == source })
		},
	})
	s.Local.Claims.OnChange(func(old, current *state.Claim) { sweeper.ClaimChanged(modelOf(old), modelOf(current)) })
	return sweeper
}

func (s *Sidecar) nudger() *nudge.Nudger {
	nudger := nudge.New(nudge.Options{
		Claim:   func(key string) *model.Claim { return modelOf(s.Local.Claims.Get(key)) },
		Write:   s.Writer.Nudge,
		Backlog: func(string) time.Duration { return 0 },
		Status:  s.nudgeStatus,
	})
	s.Local.Claims.OnChange(func(old, current *state.Claim) {
		if s.Local.Assigned(old) && current != nil && current.Selected == "" {
			nudger.Follow(current.Claim)
		}
	})
	return nudger
}

// nudgeStatus takes any claim that stays without a node to have a pod waiting, as no pods are in view.
func (s *Sidecar) nudgeStatus(c *model.Claim) nudge.Status {
	class := s.Local.Class(c.Class)
	bindsLate := class != nil && !class.Immediate()
	if bindsLate && c.Pending() && c.Selected == "" {
		return nudge.SetAside
	}
	return nudge.Done
}

// waitsFor is what a sidecar can tell of a pending claim.
func (s *Sidecar) waitsFor(c *model.Claim) string {
	switch class := s.Local.Class(c.Class); {
	case c.Provisioner != s.Local.Driver.Name || !c.Pending() || c.Populated:
		return ""
	case c.Selected == s.Local.NodeName:
		return "node " + c.Selected + " to make its volume, and Kubernetes to bind it"
	case class != nil && class.Immediate():
		return "a node that has room for it"
	}
	return ""
}

// announceFindings warns of orphaned and missing volumes. The sidecar has dropped the PVs of other nodes,
// so it reads them again if it has a volume that one of them may be about.
func (s *Sidecar) announceFindings(ctx context.Context) (time.Duration, error) {
	report := s.Report()
	unmatchedIDs := sets.New(report.UnmatchedIDs()...)
	matching := cache.New(s.Local.API.CoreV1().PersistentVolumes(), cache.Selector{}, func(object *corev1.PersistentVolume) *model.Volume {
		if pv := model.VolumeOf(object); pv.Driver == s.Local.Driver.Name && unmatchedIDs.Has(pv.Handle) {
			return pv
		}
		return nil
	})
	if unmatchedIDs.Len() > 0 {
		if err := matching.Load(ctx); err != nil {
			return 0, fmt.Errorf("list PVs: %w", err)
		}
	}
	var found findings.Findings
	for _, pv := range matching.List() {
		held, err := s.Local.Owner(ctx, pv)
		if err != nil {
			return 0, err
		}
		found.Match(s.Local.NodeName, pv, held.SeenOn([]string{s.Local.NodeName}), unmatchedIDs)
	}
	found.Orphans = sets.List(unmatchedIDs)
	for _, name := range ptr.Deref(report.Audit, model.Audit{}).Missing {
		if pv := s.Local.Volumes.Get(name); pv != nil {
			found.Missing = append(found.Missing, pv.Volume)
		}
	}
	found.Announce(s.Local.NodeName, s.Events, s.Metrics)
	return 0, nil
}
