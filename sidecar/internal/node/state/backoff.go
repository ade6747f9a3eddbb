package state

import (
	"cmp"
	"maps"
	"sync"
	"time"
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
	mu        sync.Mutex
	causes    map[string]string
	listeners []func()
}

// OnChange has listen called when a backoff starts or ends. It must not block.
// Call OnChange before any other method.
func (b *Backoff) OnChange(listen func()) { b.listeners = append(b.listeners, listen) }

// Set starts the backoff of a class or of AllClasses, or ends it if cause is empty.
func (b *Backoff) Set(scope, cause string) {
	b.mu.Lock()
	next := map[string]string{}
	maps.Copy(next, b.causes)
	if next[scope] = cause; cause == "" {
		delete(next, scope)
	}
	b.causes = next
	b.mu.Unlock()
	for _, listen := range b.listeners {
		listen()
	}
}

// Causes returns the cause of each backoff, by scope. Do not change the result.
func (b *Backoff) Causes() map[string]string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.causes
}

// Cause says why a class or AllClasses is not on offer, or returns "".
func (b *Backoff) Cause(scope string) string {
	causes := b.Causes()
	return cmp.Or(causes[AllClasses], causes[scope])
}
