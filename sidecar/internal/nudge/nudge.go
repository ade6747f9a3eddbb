// Package nudge follows up on claims that were rescheduled or reassigned, until their pods are placed.
//
// The scheduler of Kubernetes 1.34 often overlooks such a write for a pod that it has
// set aside as unschedulable, and then waits five minutes. Any later write wakes it.
package nudge

import (
	"context"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

const (
	// A claim is nudged once nobody has written to it for firstDelay, and after twice as long each further time.
	firstDelay = 2 * time.Second
	maxNudges  = 3
)

// A Status says what a claim's pods are doing.
type Status int

const (
	// Done means that no pod waits for the scheduler.
	Done Status = iota
	// Busy means that someone is at work on the pod. A write now could make theirs conflict.
	Busy
	// SetAside means that the scheduler is waiting for a reason to try again.
	SetAside
)

// Options are a Nudger's dependencies.
type Options struct {
	// Claim returns a claim from the cache, or nil.
	Claim  func(key string) *model.Claim
	Status func(*model.Claim) Status
	// Backlog returns how far the scheduler's writes may lag behind its decisions.
	Backlog func(namespace string) time.Duration
	Write   func(context.Context, *model.Claim) (bool, error)
}

// A Nudger wakes the scheduler, a bounded number of times for each reschedule.
type Nudger struct {
	Options
	claims   *loop.Loop[string]
	followed loop.Map[string, progress]
}

type progress struct {
	nudges int
	// version is the claim's as of since.
	version string
	since   time.Time
}

// New returns a nudger.
func New(o Options) *Nudger {
	n := &Nudger{Options: o}
	n.claims = loop.New(n.sync, loop.Options{})
	return n
}

// Run nudges until ctx ends.
func (n *Nudger) Run(ctx context.Context) { n.claims.Run(ctx) }

// Follow starts on a claim that has just lost its node.
func (n *Nudger) Follow(c *model.Claim) {
	n.followed.Set(c.Key(), progress{version: c.ResourceVersion, since: time.Now()})
	n.claims.AddAfter(c.Key(), firstDelay)
}

// Follows reports whether a claim may still be nudged.
func (n *Nudger) Follows(c *model.Claim) bool {
	_, followed := n.followed.Get(c.Key())
	return followed
}

func (n *Nudger) sync(ctx context.Context, key string) (time.Duration, error) {
	c := n.Claim(key)
	p, followed := n.followed.Get(key)
	gone := c == nil || c.Terminating
	if !followed || gone || p.nudges == maxNudges {
		n.followed.Delete(key)
		return 0, nil
	}
	status := n.Status(c)
	if status == Done {
		n.followed.Delete(key)
		return 0, nil
	}
	if status == Busy || p.version != c.ResourceVersion {
		p.version = c.ResourceVersion
		p.since = time.Now()
		n.followed.Set(key, p)
	}
	if left := firstDelay<<p.nudges + n.Backlog(c.Namespace) - time.Since(p.since); left > 0 {
		return min(left, firstDelay), nil
	}
	// A write that fails counts too: nothing depends on it but speed.
	p.nudges++
	p.since = time.Now()
	n.followed.Set(key, p)
	_, err := n.Write(ctx, c)
	return time.Second, err
}
