// Package immediate chooses nodes for Immediate claims, which the scheduler never sees.
package immediate

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

const (
	// podArrivalDelay is how long a claim waits for a pod that is created along with it,
	// as by one kubectl apply or a StatefulSet.
	podArrivalDelay = 80 * time.Millisecond
	// replicaPodArrivalDelay is the same for a claim that may be a replica's. Its pod may be
	// held up by a controller's rate limit, and must not be split from its anti-affinity.
	replicaPodArrivalDelay = 2 * time.Second
	// siblingArrivalDelay is how long a claim waits for another that its pod mounts, and that does not exist yet.
	siblingArrivalDelay = 10 * time.Second
	// warnAfter is how long a claim fits nowhere before that earns a warning.
	warnAfter = time.Second
	// sourceRecheck is the pace for claims whose source is not ready.
	sourceRecheck = 2 * time.Second
	// Claims that fit nowhere are tried again after gather, and perFilter more for
	// each pair of claim and node. However many they are, they leave the CPU mostly free.
	gather    = 250 * time.Millisecond
	perFilter = 10 * time.Microsecond
)

// Options are a Placer's dependencies.
type Options struct {
	View    *state.View
	Sources datasource.Client
	Writer  *client.Writer
	Events  *events.Recorder
	// Grace is how long a claim waits for its owner's node, or for another driver to choose first.
	Grace time.Duration
}

// A Placer selects a node for each Immediate claim.
type Placer struct {
	Options
	claims  *loop.Loop[string]
	rescan  loop.Task
	arrived loop.Timers[types.UID]
	running *state.RunningPods

	// mu makes each choice see the ones before it.
	mu sync.Mutex
}

// New returns a placer that follows o.View.
func New(o Options) *Placer {
	p := &Placer{Options: o, running: o.View.FollowRunningPods(o.Sources.Core)}
	p.claims = loop.New(p.sync, loop.Options{Name: "place", Workers: 8})
	p.rescan = loop.NewTask(p.queueUnplaced, loop.Options{})

	o.View.Claims.OnChange(p.claimChanged)
	o.View.Classes.OnEach(func(*model.Class) { p.retryUnplaced() })
	o.View.Nodes.OnChange(func(old, current *model.Node) {
		if !model.SameNode(old, current) {
			p.retryUnplaced()
		}
	})
	o.View.Heartbeats.OnChange(func(old, current *model.Heartbeat) {
		if p.heartbeatChanged(old, current) {
			p.retryUnplaced()
		}
	})
	o.View.Pods.OnEach(p.queueMounted)
	return p
}

// Run places claims until ctx ends.
func (p *Placer) Run(ctx context.Context) { loop.All(ctx, p.claims.Run, p.rescan.Run) }

func (p *Placer) queue(c *model.Claim) {
	if p.View.Awaited(c) == state.Nowhere {
		p.claims.Add(c.Key())
	}
}

func (p *Placer) queueMounted(pod *model.Pod) {
	for _, c := range p.View.Mounted(pod) {
		p.queue(c)
	}
}

func (p *Placer) retryUnplaced() { p.rescan.KickAfter(p.rescanDelay()) }

func (p *Placer) rescanDelay() time.Duration {
	return gather + time.Duration(p.View.AwaitingOn.Count(state.Nowhere)*p.View.Nodes.Len())*perFilter
}

// queueUnplaced queues one claim of each batch, which is placed or refused as a whole.
func (p *Placer) queueUnplaced(context.Context) (time.Duration, error) {
	expiry := p.View.Assumed.Expire(time.Now())
	covered := sets.New[types.UID]()
	for _, c := range p.View.AwaitingOn.Get(state.Nowhere) {
		if covered.Has(c.UID) || !p.View.Immediate(c) {
			continue
		}
		batch, _ := p.batchOf(c, false)
		for _, other := range batch.Unplaced {
			covered.Insert(other.UID)
		}
		p.queue(c)
	}
	return max(min(expiry, loop.ResyncPeriod), p.rescanDelay()), nil
}

// batchOf also reports whether c has been placed, although the view does not show it yet.
func (p *Placer) batchOf(c *model.Claim, byOwner bool) (_ state.Batch, placed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.View.Assumed.NodeOf(c) != "" {
		return state.Batch{}, true
	}
	return p.View.Batch(c, byOwner, p.View.Assumed.NodeOf), false
}

func (p *Placer) claimChanged(old, current *model.Claim) {
	if old != nil {
		p.forgetSettled(old, current)
	}
	samePlace := old != nil && current != nil && current.Selected == old.Selected && current.Volume == old.Volume
	if !samePlace {
		for _, pod := range p.View.PodsMounting(cmp.Or(old, current).Key()) {
			p.queueMounted(pod)
		}
	}
	if current != nil {
		p.queue(current)
	}
}

// forgetSettled drops the timer and the reservation that a claim no longer needs, and retries what it may have held back.
func (p *Placer) forgetSettled(old, current *model.Claim) {
	if !old.StillPendingAs(current) {
		p.arrived.Delete(old.UID)
	}
	freed := p.View.Assumed.ClaimChanged(old.UID, current)
	boundOrGone := current == nil || current.Terminating != old.Terminating || current.Volume != old.Volume
	if freed || boundOrGone {
		p.retryUnplaced()
	}
}

// unplaced reports whether it falls to us to choose a node for c.
func (p *Placer) unplaced(c *model.Claim) bool {
	return p.View.Awaited(c) == state.Nowhere && p.View.Immediate(c) && c.Unsupported == ""
}

// heartbeatChanged reports whether a node may now take claims that it could not before.
func (p *Placer) heartbeatChanged(old, current *model.Heartbeat) bool {
	if old == nil || current == nil {
		return true
	}
	if old.Volumes == current.Volumes && maps.EqualFunc(old.Space, current.Space, model.FreeSpace.Equal) {
		return old.State != current.State || len(old.Failures) != len(current.Failures) || p.View.LifeLeft(old) <= 0
	}
	p.View.Assumed.Measured(current.Node)
	return true
}

func (p *Placer) sync(ctx context.Context, key string) (time.Duration, error) {
	c := p.View.Claims.Get(key)
	if c == nil || !p.unplaced(c) {
		return 0, nil
	}
	if hold, err := p.View.HoldOn(ctx, c); hold != nil || err != nil {
		return sourceRecheck, err // The router says why.
	}
	batch, placed := p.batchOf(c, true)
	if placed {
		return 0, nil
	}
	if left := p.arrived.Left(c.UID, p.delay(c, batch)); left > 0 {
		p.announceAbsent(c, batch)
		return left, nil
	}

	// Sources and running pods take live reads, so they are found outside the lock.
	sources, err := p.View.Sources(ctx, p.Sources, batch.Unplaced)
	if err != nil {
		// The source of a claim that only has the same owner holds nothing up.
		batch, _ = p.batchOf(c, false)
		if sources, err = p.View.Sources(ctx, p.Sources, batch.Unplaced); err != nil {
			p.Events.WarnOnce(c.Subject(), names.WaitingForSource, "Waiting for %v.", err)
			return sourceRecheck, nil
		}
	}
	choice, err := state.ChooseChecked(ctx, p.running, func(check func(state.Choice) bool) state.Choice {
		return p.choose(c, sources, check)
	})
	if err != nil {
		return 0, err
	}
	return 0, p.assign(ctx, choice)
}

// delay returns how long a claim waits for what may still come and bear on its node.
func (p *Placer) delay(c *model.Claim, batch state.Batch) time.Duration {
	delay := podArrivalDelay
	tiedByOwner := c.Group == "" && batch.Colocated > 1
	if len(p.View.Users(c)) == 0 && (c.Replica || tiedByOwner) {
		delay = replicaPodArrivalDelay
	}
	for _, pod := range batch.Pods {
		mounted := p.View.Mounted(pod)
		if len(mounted) < len(pod.ClaimKeys()) {
			delay = max(delay, siblingArrivalDelay)
		}
		for _, other := range mounted {
			delay = max(delay, p.headStart(other))
		}
	}
	return delay
}

// headStart returns how long another driver has to place a claim of the same pod. Of a pod's drivers, the first by
// name chooses and the others follow. A provisioner that is not ours would not follow, so it gets to go first in any case.
func (p *Placer) headStart(other *model.Claim) time.Duration {
	class := p.View.Classes.Get(other.Class)
	placedByOthers := class != nil && class.Provisioner != p.View.Driver && class.Immediate()
	needsNode := other.Pending() && other.Selected == "" && !other.EveryNode
	switch {
	case !placedByOthers || !needsNode:
		return 0
	case class.Provisioner < p.View.Driver:
		return p.Grace
	case !p.View.AlsoServes(class.Provisioner):
		return p.Grace * 3 / 4
	}
	return 0
}

// announceAbsent says so if c waits for a claim that does not exist.
func (p *Placer) announceAbsent(c *model.Claim, batch state.Batch) {
	for _, pod := range batch.Pods {
		absent := slices.IndexFunc(pod.ClaimKeys(), func(key string) bool { return p.View.Claims.Get(key) == nil })
		if absent < 0 {
			continue
		}
		if left := p.arrived.Left(c.UID, warnAfter); left > 0 {
			p.claims.AddAfter(c.Key(), left)
		} else if p.Events.First(c.Subject(), "waits for claims") {
			p.Events.Normal(c.Subject(), names.WaitingForClaims,
				"Waiting for claim %s, which pod %s also mounts, to be created, so that they are placed together. The wait ends after %s.",
				pod.Claims[absent], pod.Name, siblingArrivalDelay)
		}
		return
	}
}

// choose picks a node for c's batch. If check agrees, it books the claims that
// are ours to assign, and leaves only those in the choice.
func (p *Placer) choose(c *model.Claim, sources []placement.Source, check func(state.Choice) bool) state.Choice {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.View.Assumed.NodeOf(c) != "" {
		return state.Choice{}
	}
	choice := p.View.Choose(c, state.Chooser{
		Sources: sources, Running: p.running, Placed: p.View.Assumed.NodeOf, Assumed: p.View.Assumed.On,
		Patient: p.arrived.Left(c.UID, p.Grace) > 0,
	})
	if choice.Node == "" {
		p.refuse(c, choice.Batch, placement.Summary(choice.Request, choice.Statuses))
		return state.Choice{}
	}
	if agreed := check(choice); !agreed {
		return state.Choice{}
	}
	// The scheduler selects a node for the late-binding ones, and will follow these.
	choice.Unplaced = slices.DeleteFunc(choice.Unplaced, func(other *model.Claim) bool {
		// A colocated claim may have come since the sources were found; it follows on its own turn.
		unlocated := other.UID != c.UID && !located(other, sources)
		return !p.View.Immediate(other) || unlocated
	})
	for _, other := range choice.Unplaced {
		p.View.Assumed.Reserve(other, choice.Node, time.Now())
	}
	p.rescan.KickAfter(placement.ReservationTime)
	return choice
}

// refuse tells the owners of a batch that it fits nowhere.
func (p *Placer) refuse(c *model.Claim, batch state.Batch, why string) {
	// Nodes that are starting, or measuring a new class, deserve a moment before we complain.
	if left := p.arrived.Left(c.UID, warnAfter); left > 0 {
		p.claims.AddAfter(c.Key(), left)
		return
	}
	for _, other := range batch.Unplaced {
		if p.View.Immediate(other) && p.Events.First(other.Subject(), "fits nowhere") {
			p.Events.Warn(other.Subject(), names.NoNodeFits, "%s The claim will be placed when one can.", why)
		}
	}
}

func (p *Placer) assign(ctx context.Context, choice state.Choice) (errs error) {
	among := sets.New[types.UID]()
	for _, c := range choice.Unplaced {
		among.Insert(c.UID)
	}
	for _, c := range choice.Unplaced {
		assigned, err := p.Writer.Assign(ctx, c, choice.Node, state.Names(p.gangOf(c, choice, among)))
		if assigned {
			continue
		}
		p.View.Assumed.Cancel(c.UID)
		if err == nil {
			p.claims.AddAfter(c.Key(), podArrivalDelay)
		}
		errs = errors.Join(errs, err)
	}
	return errs
}

// gangOf returns the claims of a choice that are made all or not at all with c. among has the UIDs of all its claims.
func (p *Placer) gangOf(c *model.Claim, choice state.Choice, among sets.Set[types.UID]) (gang []*model.Claim) {
	if choice.Request.Thin {
		// The driver may refuse the last of them, and then none must stay.
		return slices.DeleteFunc(slices.Clone(choice.Unplaced), func(sibling *model.Claim) bool { return sibling.Namespace != c.Namespace })
	}
	for _, pod := range p.View.PodsMounting(c.Key()) {
		gang = append(gang, p.View.Siblings(c, pod)...)
	}
	return slices.DeleteFunc(gang, func(sibling *model.Claim) bool { return !among.Has(sibling.UID) })
}

// located reports whether c has no source, or one that is among sources.
func located(c *model.Claim, sources []placement.Source) bool {
	return c.Source == nil || slices.ContainsFunc(sources, func(s placement.Source) bool { return s.Source == *c.Source })
}
