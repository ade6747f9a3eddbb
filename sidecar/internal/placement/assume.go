package placement

import (
	"maps"
	"math"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// ReservationTime is how long a pending claim holds space. After that its node probably
// cannot make the volume, and it must not keep other claims out.
const ReservationTime = 10 * time.Second

// An AssumeCache counts the Immediate claims that have been placed, and the volumes that moves will bring, until
// a node's own figures include them. It may be off for a moment either way: a node that turns out full
// refuses the volume, and a new report retries the claims that found no capacity. The zero value is empty.
type AssumeCache struct {
	mu           sync.Mutex
	reservations map[types.UID]*reservation
	accounts     map[string]*account
	// arrivals holds those of moves by their claims' keys, and arriving their sums by node.
	arrivals map[string]Arrival
	arriving map[string]Assumed
}

type reservation struct {
	claim *model.Claim // As it was when it was placed.
	node  string
	since time.Time
	// Once both hold, the node's report is taken to include the volume.
	bound, measured bool
}

type account struct {
	Assumed
	reservations map[types.UID]*reservation
}

// An Arrival is a claim that a move is taking to a node.
type Arrival struct {
	// Claim is the claim's key.
	Claim, Node, Class string
	// Bytes is zero once the node has made the volume.
	Bytes int64
}

func (a *Assumed) add(class string, bytes int64, sign int) {
	if a.ByClass == nil {
		a.ByClass = map[string]int64{}
	}
	a.Volumes += sign
	a.Bytes += int64(sign) * bytes
	a.ByClass[class] += int64(sign) * bytes
}

func (l *AssumeCache) lock() (unlock func()) {
	l.mu.Lock()
	if l.reservations == nil {
		l.reservations = map[types.UID]*reservation{}
		l.accounts = map[string]*account{}
		l.arrivals = map[string]Arrival{}
		l.arriving = map[string]Assumed{}
	}
	return l.mu.Unlock
}

// On returns what is on its way to a node.
func (l *AssumeCache) On(node string) Assumed {
	defer l.lock()()
	sum := l.arriving[node]
	sum.ByClass = maps.Clone(sum.ByClass)
	if a := l.accounts[node]; a != nil {
		for class, bytes := range a.ByClass {
			sum.add(class, bytes, 1)
		}
		sum.Volumes = l.arriving[node].Volumes + a.Volumes
	}
	return sum
}

// SetArrivals replaces all that moves are bringing.
func (l *AssumeCache) SetArrivals(arrivals []Arrival) {
	defer l.lock()()
	clear(l.arrivals)
	clear(l.arriving)
	l.expect(arrivals)
}

// Expect adds the arrivals of one more move.
func (l *AssumeCache) Expect(arrivals []Arrival) {
	defer l.lock()()
	l.expect(arrivals)
}

func (l *AssumeCache) expect(arrivals []Arrival) {
	for _, a := range arrivals {
		l.arrivals[a.Claim] = a
		if a.Bytes > 0 {
			sum := l.arriving[a.Node]
			sum.add(a.Class, a.Bytes, 1)
			l.arriving[a.Node] = sum
		}
	}
}

// Destination returns the node that a move is taking one of a pod's claims to, or "".
func (l *AssumeCache) Destination(pod *model.Pod) string {
	defer l.lock()()
	for _, key := range pod.ClaimKeys() {
		if a, moving := l.arrivals[key]; moving {
			return a.Node
		}
	}
	return ""
}

// Reserve counts an Immediate claim that has been placed.
func (l *AssumeCache) Reserve(c *model.Claim, node string, now time.Time) {
	defer l.lock()()
	l.cancel(c.UID)
	a := l.accounts[node]
	if a == nil {
		a = &account{reservations: map[types.UID]*reservation{}}
		l.accounts[node] = a
	}
	r := &reservation{claim: c, node: node, since: now}
	l.reservations[c.UID] = r
	a.reservations[c.UID] = r
	a.add(c.Class, c.Bytes, 1)
}

// Cancel ends a claim's reservation.
func (l *AssumeCache) Cancel(uid types.UID) {
	defer l.lock()()
	l.cancel(uid)
}

func (l *AssumeCache) cancel(uid types.UID) {
	r := l.reservations[uid]
	if r == nil {
		return
	}
	a := l.accounts[r.node]
	a.add(r.claim.Class, r.claim.Bytes, -1)
	delete(l.reservations, uid)
	delete(a.reservations, uid)
	if len(a.reservations) == 0 {
		delete(l.accounts, r.node)
	}
}

// NodeOf returns the node that a claim was placed on, if this version of it is from before that.
func (l *AssumeCache) NodeOf(c *model.Claim) string {
	defer l.lock()()
	if r := l.reservations[c.UID]; r != nil && r.claim.ResourceVersion == c.ResourceVersion {
		return r.node
	}
	return ""
}

// ClaimChanged follows a reserved claim, and reports whether its reservation ended.
func (l *AssumeCache) ClaimChanged(uid types.UID, current *model.Claim) bool {
	defer l.lock()()
	r := l.reservations[uid]
	if r == nil || (current != nil && current.ResourceVersion == r.claim.ResourceVersion) {
		return false
	}
	left := current == nil || current.UID != uid || current.Selected != r.node
	r.bound = !left && current.Volume != ""
	if left || (r.bound && r.measured) {
		l.cancel(uid)
		return true
	}
	return false
}

// Expire ends the reservations that have had their time, and returns when the next will have.
func (l *AssumeCache) Expire(now time.Time) (next time.Duration) {
	defer l.lock()()
	next = math.MaxInt64
	for uid, r := range l.reservations {
		switch left := ReservationTime - now.Sub(r.since); {
		case r.bound: // The node's next report ends it.
		case left <= 0:
			l.cancel(uid)
		default:
			next = min(next, left)
		}
	}
	return next
}

// Measured notes that a node has reported new figures.
func (l *AssumeCache) Measured(node string) {
	defer l.lock()()
	a := l.accounts[node]
	if a == nil {
		return
	}
	for uid, r := range a.reservations {
		r.measured = true
		if r.bound {
			l.cancel(uid)
		}
	}
}
