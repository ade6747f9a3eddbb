// Package place chooses nodes for Immediate claims, which the scheduler never sees.
package place

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/claims"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/source"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/view"
)

const (
	// company is how long a claim waits for a pod that is created along with it,
	// as by one kubectl apply or a StatefulSet.
	company = 80 * time.Millisecond
	// patience is how long a claim fits nowhere before that earns a warning.
	patience = time.Second
	// sourceRecheck is the pace for claims whose source is not ready.
	sourceRecheck = 2 * time.Second
	// Claims that fit nowhere are tried again after gather, and perVerdict more for
	// each pair of claim and node. However many they are, they leave the CPU mostly free.
	gather     = 250 * time.Millisecond
	perVerdict = 10 * time.Microsecond
)

// Options are a Placer's dependencies.
type Options struct {
	View    *view.View
	Sources source.Client
	Writer  *claims.Writer
	Events  *events.Recorder
}

// A Placer selects a node for each Immediate claim.
type Placer struct {
	Options
	claims  *loop.Loop[string]
	rescan  loop.Task
	arrived loop.Timers[types.UID]

	// mu makes each choice see the ones before it.
	mu     sync.Mutex
	ledger ledger
}

// New returns a placer that follows o.View.
func New(o Options) *Placer {
	p := &Placer{Options: o, ledger: newLedger()}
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
	o.View.Pods.OnEach(func(pod *model.Pod) {
		for _, c := range o.View.Mounted(pod) {
			p.queue(c)
		}
	})
	return p
}

// Run places claims until ctx ends.
func (p *Placer) Run(ctx context.Context) { loop.All(ctx, p.claims.Run, p.rescan.Run) }

func (p *Placer) queue(c *model.Claim) {
	if p.View.Awaited(c) == view.Nowhere {
		p.claims.Add(c.Key())
	}
}

func (p *Placer) retryUnplaced() {
	p.rescan.KickAfter(gather + time.Duration(p.View.AwaitingOn.Count(view.Nowhere)*p.View.Nodes.Len())*perVerdict)
}

// queueUnplaced queues one claim of each batch, which is placed or refused as a whole.
func (p *Placer) queueUnplaced(context.Context) (time.Duration, error) {
	covered := sets.New[types.UID]()
	for _, c := range p.View.AwaitingOn.Get(view.Nowhere) {
		if covered.Has(c.UID) || !p.View.Immediate(c) {
			continue
		}
		batch, _ := p.batchOf(c)
		for _, other := range batch.Unplaced {
			covered.Insert(other.UID)
		}
		p.queue(c)
	}
	return 0, nil
}

// batchOf also reports whether c has been placed, although the view does not show it yet.
func (p *Placer) batchOf(c *model.Claim) (_ view.Batch, placed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ledger.nodeOf(c) != "" {
		return view.Batch{}, true
	}
	return p.View.Batch(c, p.ledger.nodeOf), false
}

func (p *Placer) claimChanged(old, current *model.Claim) {
	if old != nil && (current == nil || !current.Pending()) {
		p.arrived.Delete(old.UID)
	}
	if old != nil {
		p.mu.Lock()
		freed := p.ledger.claimChanged(old.UID, current)
		p.mu.Unlock()
		if freed {
			p.retryUnplaced()
		}
	}
	if current != nil {
		p.queue(current)
	}
}

// heartbeatChanged reports whether a node may now take claims that it could not before.
func (p *Placer) heartbeatChanged(old, current *model.Heartbeat) bool {
	if old == nil || current == nil {
		return true
	}
	if old.Volumes == current.Volumes && maps.EqualFunc(old.Space, current.Space, model.Space.Equal) {
		return old.State != current.State || p.View.LifeLeft(old) <= 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ledger.measured(current.Node)
	return true
}

func (p *Placer) sync(ctx context.Context, key string) (time.Duration, error) {
	c := p.View.Claims.Get(key)
	if c == nil || p.View.Awaited(c) != view.Nowhere || !p.View.Immediate(c) {
		return 0, nil
	}
	if left := p.arrived.Left(c.UID, company); left > 0 {
		return left, nil
	}

	// Sources take live reads, so they are found outside the lock.
	batch, placed := p.batchOf(c)
	if placed {
		return 0, nil
	}
	sources, err := p.View.Sources(ctx, p.Sources, batch.Unplaced)
	if err != nil {
		p.Events.WarnOnce(c.Subject(), names.WaitingForSource, "Waiting for %v.", err)
		return sourceRecheck, nil
	}
	node, chosen := p.choose(c, sources)
	return 0, p.assign(ctx, node, chosen)
}

// choose picks a node for c's batch, and books the claims that are ours to assign.
func (p *Placer) choose(c *model.Claim, sources []placement.Source) (node string, chosen []*model.Claim) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ledger.nodeOf(c) != "" {
		return "", nil
	}
	batch := p.View.Batch(c, p.ledger.nodeOf)
	request := p.View.Request(batch.Unplaced, batch.Pods, sources)
	request.Among = batch.Among

	nodes := p.View.Nodes.List()
	candidates := make([]placement.Candidate, len(nodes))
	for i, node := range nodes {
		candidates[i] = p.View.Candidate(node)
		candidates[i].Promised = p.ledger.promised(node.Name)
	}
	node, verdicts := placement.Choose(request, candidates)
	if node == "" {
		p.refuse(c, batch, placement.Summary(request, verdicts))
		return "", nil
	}
	// The scheduler selects a node for the late-binding ones, and will follow these.
	chosen = slices.DeleteFunc(batch.Unplaced, func(other *model.Claim) bool {
		// A tied claim may have come since the sources were found; it follows on its own turn.
		unlocated := other.Source != nil && other.UID != c.UID && !slices.ContainsFunc(sources, func(s placement.Source) bool { return s.Source == *other.Source })
		return !p.View.Immediate(other) || unlocated
	})
	for _, other := range chosen {
		p.ledger.book(other, node)
	}
	return node, chosen
}

// refuse tells the owners of a batch that it fits nowhere.
func (p *Placer) refuse(c *model.Claim, batch view.Batch, why string) {
	// Nodes that are starting, or measuring a new class, deserve a moment before we complain.
	if left := p.arrived.Left(c.UID, patience); left > 0 {
		p.claims.AddAfter(c.Key(), left)
		return
	}
	for _, other := range batch.Unplaced {
		if p.View.Immediate(other) && p.Events.First(other.Subject(), "fits nowhere") {
			p.Events.Warn(other.Subject(), names.NoNodeFits, "%s The claim will be placed when one can.", why)
		}
	}
}

func (p *Placer) assign(ctx context.Context, node string, chosen []*model.Claim) (errs error) {
	among := sets.New[types.UID]()
	for _, c := range chosen {
		among.Insert(c.UID)
	}
	for _, c := range chosen {
		var gang []*model.Claim
		for _, pod := range p.View.PodsOf(c) {
			gang = append(gang, p.View.Mates(c, pod)...)
		}
		gang = slices.DeleteFunc(gang, func(mate *model.Claim) bool { return !among.Has(mate.UID) })
		assigned, err := p.Writer.Assign(ctx, c, node, view.Names(gang))
		if !assigned {
			p.mu.Lock()
			p.ledger.cancel(c.UID)
			p.mu.Unlock()
			p.claims.AddAfter(c.Key(), company)
		}
		errs = errors.Join(errs, err)
	}
	return errs
}
