// Package standby lets the standby write what the coordinator should have, and nothing else.
//
// The standby runs the same controllers for routing and placement, and so wants the same
// writes. It makes one only if the claim is still unchanged a second later.
package standby

import (
	"sync"
	"time"

	utilcache "k8s.io/apimachinery/pkg/util/cache"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

const (
	// delay is how long the coordinator has for each write.
	delay = time.Second
	// A coordinator that has routed busyRate claims within the delay is only busy, and would lose time to conflicts.
	busyRate = 10
	// takeOverAfter is how long the standby does all of the routing before it asks for the Lease.
	takeOverAfter = 10 * time.Second
	// intentLife outlasts the longest pause between two attempts at one write.
	intentLife = 2 * loop.ResyncPeriod
)

// Options are a Gate's dependencies.
type Options struct {
	View *state.View
	// Promoted is closed once this process is the coordinator, and then the gate is open.
	Promoted <-chan struct{}
	// TakeOver is called when the coordinator has made no progress for long. It must not block.
	TakeOver func(idle time.Duration)
}

// A Gate holds a standby's writes back.
type Gate struct {
	Options
	intents *utilcache.Expiring

	mu sync.Mutex
	// progress holds the times of the coordinator's latest writes, oldest first.
	progress [busyRate]time.Time
	// coveringSince is the time of our first write since the coordinator's last.
	coveringSince time.Time
}

// An intent is the wish to write one version of a claim.
type intent struct {
	version  string
	since    time.Time
	admitted bool
}

// New returns a gate that follows o.View.
func New(o Options) *Gate {
	g := &Gate{Options: o, intents: utilcache.NewExpiring()}
	o.View.Claims.OnChange(g.claimChanged)
	return g
}

// StandingBy reports whether the gate is holding writes back.
func (g *Gate) StandingBy() bool {
	select {
	case <-g.Promoted:
		return false
	default:
		return true
	}
}

// Admit returns a loop.Later while the write is still the coordinator's to make.
func (g *Gate) Admit(c *model.Claim) error {
	if !g.StandingBy() {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	i := g.intent(c)
	if i.version != c.ResourceVersion {
		i = intent{version: c.ResourceVersion, since: time.Now()}
	}
	wait := max(delay-time.Since(i.since), delay-time.Since(g.progress[0]))
	i.admitted = i.admitted || wait <= 0
	if g.intents.Set(c.UID, i, intentLife); wait > 0 {
		return loop.Later(max(wait, delay/10))
	}
	return nil
}

// Landed notes a write that the standby has made in the coordinator's place.
func (g *Gate) Landed() {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch idle := time.Since(g.coveringSince); {
	case !g.StandingBy():
	case g.coveringSince.IsZero():
		g.coveringSince = time.Now()
	case idle >= takeOverAfter:
		g.coveringSince = time.Time{}
		g.TakeOver(idle)
	}
}

func (g *Gate) intent(c *model.Claim) intent {
	stored, _ := g.intents.Get(c.UID)
	i, _ := stored.(intent)
	return i
}

func (g *Gate) claimChanged(old, current *model.Claim) {
	if old == nil || current == nil || current.Route == "" || current.Route == old.Route || g.View.Class(current.Class) == nil {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if i := g.intent(old); i.version != old.ResourceVersion || !i.admitted {
		g.progress, g.coveringSince = [busyRate]time.Time(append(g.progress[1:], time.Now())), time.Time{}
	}
}
