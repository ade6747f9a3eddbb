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

// Options are a Throttle's dependencies.
type Options struct {
	View *state.View
	// Promoted is closed once this process is the coordinator, and then nothing is held back.
	Promoted <-chan struct{}
	// TakeOver is called when the coordinator has made no progress for long. It must not block.
	TakeOver func(idle time.Duration)
}

// A Throttle holds a standby's writes back.
type Throttle struct {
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

// New returns a throttle that follows o.View.
func New(o Options) *Throttle {
	t := &Throttle{Options: o, intents: utilcache.NewExpiring()}
	o.View.Claims.OnChange(t.claimChanged)
	return t
}

// StandingBy reports whether the throttle is holding writes back.
func (t *Throttle) StandingBy() bool {
	select {
	case <-t.Promoted:
		return false
	default:
		return true
	}
}

// Admit returns a loop.Later while the write is still the coordinator's to make.
func (t *Throttle) Admit(c *model.Claim) error {
	if !t.StandingBy() {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	i := t.intent(c)
	if i.version != c.ResourceVersion {
		i = intent{version: c.ResourceVersion, since: time.Now()}
	}
	wait := max(delay-time.Since(i.since), delay-time.Since(t.progress[0]))
	i.admitted = i.admitted || wait <= 0
	t.intents.Set(c.UID, i, intentLife)
	if wait > 0 {
		return loop.Later(max(wait, delay/10))
	}
	return nil
}

// Landed notes a write that the standby has made in the coordinator's place.
func (t *Throttle) Landed() {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch idle := time.Since(t.coveringSince); {
	case !t.StandingBy():
	case t.coveringSince.IsZero():
		t.coveringSince = time.Now()
	case idle >= takeOverAfter:
		t.coveringSince = time.Time{}
		t.TakeOver(idle)
	}
}

func (t *Throttle) intent(c *model.Claim) intent {
	stored, _ := t.intents.Get(c.UID)
	i, _ := stored.(intent)
	return i
}

func (t *Throttle) claimChanged(old, current *model.Claim) {
	if old == nil || current == nil {
		return
	}
	newlyRouted := current.Route != "" && current.Route != old.Route
	if !newlyRouted || t.View.Class(current.Class) == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := t.intent(old); i.version == old.ResourceVersion && i.admitted {
		return // The write was our own.
	}
	copy(t.progress[:], t.progress[1:])
	t.progress[busyRate-1] = time.Now()
	t.coveringSince = time.Time{}
}
