package immediate

import (
	"math"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// An assumeCache counts what has been placed until the node's own figures include it.
// It may be off for a moment either way: a node that turns out full releases
// the claim, and a new report retries the claims that found no capacity.
type assumeCache struct {
	reservations map[types.UID]*reservation
	accounts     map[string]*account
}

type reservation struct {
	claim *model.Claim // As it was when it was placed.
	node  string
	since time.Time
	// Once both hold, the node's report is taken to include the volume.
	bound, measured bool
}

type account struct {
	placement.Assumed
	reservations map[types.UID]*reservation
}

func newAssumeCache() assumeCache {
	return assumeCache{reservations: map[types.UID]*reservation{}, accounts: map[string]*account{}}
}

func (l assumeCache) reserve(c *model.Claim, node string, now time.Time) {
	l.cancel(c.UID)
	a := l.accounts[node]
	if a == nil {
		a = &account{Assumed: placement.Assumed{ByClass: map[string]int64{}}, reservations: map[types.UID]*reservation{}}
		l.accounts[node] = a
	}
	b := &reservation{claim: c, node: node, since: now}
	l.reservations[c.UID], a.reservations[c.UID] = b, b
	a.add(c, 1)
}

func (l assumeCache) cancel(uid types.UID) {
	b := l.reservations[uid]
	if b == nil {
		return
	}
	a := l.accounts[b.node]
	a.add(b.claim, -1)
	delete(l.reservations, uid)
	if delete(a.reservations, uid); len(a.reservations) == 0 {
		delete(l.accounts, b.node)
	}
}

func (a *account) add(c *model.Claim, sign int) {
	a.Volumes += sign
	a.Bytes += int64(sign) * c.Bytes
	a.ByClass[c.Class] += int64(sign) * c.Bytes
}

func (l assumeCache) assumed(node string) placement.Assumed {
	if a := l.accounts[node]; a != nil {
		return a.Assumed
	}
	return placement.Assumed{}
}

// nodeOf returns the node that a claim was placed on, if this version of it is from before that.
func (l assumeCache) nodeOf(c *model.Claim) string {
	if b := l.reservations[c.UID]; b != nil && b.claim.ResourceVersion == c.ResourceVersion {
		return b.node
	}
	return ""
}

// claimChanged follows a reserved claim, and reports whether its reservation ended.
func (l assumeCache) claimChanged(uid types.UID, current *model.Claim) bool {
	b := l.reservations[uid]
	if b == nil || (current != nil && l.nodeOf(current) != "") {
		return false
	}
	left := current == nil || current.UID != uid || current.Selected != b.node
	b.bound = !left && current.Volume != ""
	if left || (b.bound && b.measured) {
		l.cancel(uid)
		return true
	}
	return false
}

// reservationTime is how long a pending claim holds space. After that its node probably
// cannot make the volume, and it must not keep other claims out.
const reservationTime = 10 * time.Second

// expire ends the reservations that have had their time, and returns when the next will have.
func (l assumeCache) expire(now time.Time) (next time.Duration) {
	next = math.MaxInt64
	for uid, b := range l.reservations {
		switch left := reservationTime - now.Sub(b.since); {
		case b.bound: // The node's next report ends it.
		case left <= 0:
			l.cancel(uid)
		default:
			next = min(next, left)
		}
	}
	return next
}

// measured notes that a node has reported new figures.
func (l assumeCache) measured(node string) {
	a := l.accounts[node]
	if a == nil {
		return
	}
	for uid, b := range a.reservations {
		if b.measured = true; b.bound {
			l.cancel(uid)
		}
	}
}
