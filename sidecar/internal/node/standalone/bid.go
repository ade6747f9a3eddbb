package standalone

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// recheck is the pace for claims that do not fit here at present.
const recheck = 5 * time.Second

// A bidder selects its own node for Immediate claims. Each eligible node waits a random while, and the first to write wins.
type bidder struct {
	Options
	claims *loop.Loop[string]
	due    loop.Map[types.UID, time.Time]
	delay  atomic.Int64
}

func newBidder(o Options) *bidder {
	b := &bidder{Options: o}
	b.delay.Store(int64(o.BaseDelay))
	b.claims = loop.New(b.sync, loop.Options{})
	b.claims.Resync(func() []string { return o.Local.Claims.Keys(b.open) })
	o.Local.Claims.OnChange(func(old, current *state.Claim) {
		if b.open(current) {
			b.claims.Add(current.Key())
		} else if old != nil {
			b.due.Delete(old.UID)
		}
	})
	return b
}

// Run bids until ctx ends.
func (b *bidder) Run(ctx context.Context) { b.claims.Run(ctx) }

func (b *bidder) open(c *state.Claim) bool {
	return c != nil && c.Selected == "" && c.Awaits(b.Local.Driver.Name)
}

func (b *bidder) sync(ctx context.Context, key string) (time.Duration, error) {
	c := b.Local.Claims.Get(key)
	if !b.open(c) {
		return 0, nil
	}
	class := b.Local.Class(c.Class)
	if class == nil || !class.Immediate() {
		return recheck, nil
	}
	due := b.due.Update(c.UID, func(due time.Time, drawn bool) time.Time {
		if drawn {
			return due
		}
		return time.Now().Add(rand.N(time.Duration(b.delay.Load()) + 1))
	})
	if wait := time.Until(due); wait > 0 {
		return wait, nil
	}
	if !b.fits(ctx, c, class) {
		return recheck, nil
	}

	won, err := b.Writer.Assign(ctx, c.Claim, b.Local.NodeName, nil)
	if won {
		b.delay.Store(int64(b.BaseDelay))
	} else if err == nil {
		b.delay.Store(min(2*b.delay.Load(), int64(b.MaxDelay)))
	}
	return 0, err
}

func (b *bidder) fits(ctx context.Context, c *state.Claim, class *model.Class) bool {
	node := b.Local.Node()
	if node == nil || !b.Local.Serving() {
		return false
	}
	request := placement.Request{Needs: []placement.Need{{Class: class, Bytes: c.Bytes}}}
	if c.Source != nil && !class.CopiesBetweenNodes {
		request.Sources = b.locate(ctx, *c.Source)
	}
	report := model.Report{Segment: b.Local.Driver.Segment, Space: b.Spaces()}
	chosen, _ := placement.Choose(request, []placement.Candidate{{Node: node, NodeState: placement.Serving, Report: report}})
	return chosen != ""
}

// locate returns where a data source is. If it cannot be found, the winner will say so, and pass the claim on later.
func (b *bidder) locate(ctx context.Context, source model.Source) []placement.Source {
	data, err := b.Sources.Find(ctx, source)
	if err != nil {
		return nil
	}
	node, _ := b.Local.Locate(ctx, data)
	if node == "" {
		return nil
	}
	return []placement.Source{{Source: data.Source, Node: node}}
}
