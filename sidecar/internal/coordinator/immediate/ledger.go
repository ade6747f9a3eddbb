package immediate

import (
	"math"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// A ledger counts what has been placed until the node's own figures include it.
// It may be off for a moment either way: a node that turns out full releases
// the claim, and a new report retries the claims that found no room.
type ledger struct {
	bookings map[types.UID]*booking
	accounts map[string]*account
}

type booking struct {
	claim *model.Claim // As it was when it was placed.
	node  string
	since time.Time
	// Once both hold, the node's report is taken to include the volume.
	bound, measured bool
}

type account struct {
	placement.Promised
	bookings map[types.UID]*booking
}

func newLedger() ledger {
	return ledger{bookings: map[types.UID]*booking{}, accounts: map[string]*account{}}
}

func (l ledger) book(c *model.Claim, node string, now time.Time) {
	l.cancel(c.UID)
	a := l.accounts[node]
	if a == nil {
		a = &account{Promised: placement.Promised{ByClass: map[string]int64{}}, bookings: map[types.UID]*booking{}}
		l.accounts[node] = a
	}
	b := &booking{claim: c, node: node, since: now}
	l.bookings[c.UID], a.bookings[c.UID] = b, b
	a.add(c, 1)
}

func (l ledger) cancel(uid types.UID) {
	b := l.bookings[uid]
	if b == nil {
		return
	}
	a := l.accounts[b.node]
	a.add(b.claim, -1)
	delete(l.bookings, uid)
	if delete(a.bookings, uid); len(a.bookings) == 0 {
		delete(l.accounts, b.node)
	}
}

func (a *account) add(c *model.Claim, sign int) {
	a.Volumes += sign
	a.Bytes += int64(sign) * c.Bytes
	a.ByClass[c.Class] += int64(sign) * c.Bytes
}

func (l ledger) promised(node string) placement.Promised {
	if a := l.accounts[node]; a != nil {
		return a.Promised
	}
	return placement.Promised{}
}

// nodeOf returns the node that a claim was placed on, if this version of it is from before that.
func (l ledger) nodeOf(c *model.Claim) string {
	if b := l.bookings[c.UID]; b != nil && b.claim.ResourceVersion == c.ResourceVersion {
		return b.node
	}
	return ""
}

// claimChanged follows a booked claim, and reports whether its booking ended.
func (l ledger) claimChanged(uid types.UID, current *model.Claim) bool {
	b := l.bookings[uid]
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

// bookingTime is how long a pending claim holds space. After that its node probably
// cannot make the volume, and it must not keep other claims out.
const bookingTime = 10 * time.Second

// expire ends the bookings that have had their time, and returns when the next will have.
func (l ledger) expire(now time.Time) (next time.Duration) {
	next = math.MaxInt64
	for uid, b := range l.bookings {
		switch left := bookingTime - now.Sub(b.since); {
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
func (l ledger) measured(node string) {
	a := l.accounts[node]
	if a == nil {
		return
	}
	for uid, b := range a.bookings {
		if b.measured = true; b.bound {
			l.cancel(uid)
		}
	}
}
