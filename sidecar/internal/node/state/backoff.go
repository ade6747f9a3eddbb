package state

import (
	"cmp"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
)

// AllClasses is the scope of a backoff that withdraws the whole node.
const AllClasses = ""

// NextBackoff returns how long to back off after a backoff of length last, which ended
// so long ago. It doubles from first up to 16 times that, and starts over after a long calm.
func NextBackoff(first, last, ago time.Duration) time.Duration {
	if ago > 16*first {
		last = 0
	}
	return min(max(2*last, first), 16*first)
}

// A Backoff says which classes a node does not offer because its creates kept
// failing. Its zero value is ready, and it is safe for concurrent use.
type Backoff struct {
	loop.Listeners
	causes loop.Map[string, string]
}

// Set starts the backoff of a class or of AllClasses, or ends it if cause is empty.
func (b *Backoff) Set(scope, cause string) {
	if cause == "" {
		b.causes.Delete(scope)
	} else {
		b.causes.Set(scope, cause)
	}
	b.Notify()
}

// Causes returns the cause of each backoff, by scope.
func (b *Backoff) Causes() map[string]string { return b.causes.Clone() }

// Cause says why a class or AllClasses is not on offer, or returns "".
func (b *Backoff) Cause(scope string) string {
	causes := b.Causes()
	return cmp.Or(causes[AllClasses], causes[scope])
}
