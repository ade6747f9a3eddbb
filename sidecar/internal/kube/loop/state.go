package loop

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

// A Map holds what a controller remembers per key. Its zero value is empty, and
// it is safe for concurrent use.
type Map[K comparable, V any] struct {
	mu     sync.Mutex
	values map[K]V
}

// Get returns the value of key, and whether there is one.
func (m *Map[K, V]) Get(key K) (V, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	value, ok := m.values[key]
	return value, ok
}

// Set gives key a value.
func (m *Map[K, V]) Set(key K, value V) { m.Update(key, func(V, bool) V { return value }) }

// Update replaces the value of key in one step, and returns the new value.
func (m *Map[K, V]) Update(key K, change func(old V, found bool) V) V {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.values == nil {
		m.values = map[K]V{}
	}
	old, found := m.values[key]
	m.values[key] = change(old, found)
	return m.values[key]
}

// Delete forgets key.
func (m *Map[K, V]) Delete(key K) { m.Take(key) }

// Take is Get and Delete in one step.
func (m *Map[K, V]) Take(key K) (V, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	value, ok := m.values[key]
	delete(m.values, key)
	return value, ok
}

// Keys returns the keys, in no order.
func (m *Map[K, V]) Keys() []K { return slices.Collect(maps.Keys(m.Clone())) }

// Clone returns a copy of the contents.
func (m *Map[K, V]) Clone() map[K]V {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.values)
}

// Timers measure, on this process's clock, how long a condition has held.
type Timers[K comparable] struct{ Map[K, time.Time] }

// Left starts key's timer unless it runs, and returns what is left of grace.
func (t *Timers[K]) Left(key K, grace time.Duration) time.Duration {
	started := t.Update(key, func(started time.Time, _ bool) time.Time { return cmp.Or(started, time.Now()) })
	return grace - time.Since(started)
}

// Locks is a mutex per name. Its zero value is ready.
type Locks struct {
	mu   sync.Mutex
	held map[string]chan struct{}
}

// Lock takes all the names, in an order that cannot deadlock.
func (l *Locks) Lock(names ...string) (unlock func()) {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	for _, name := range names {
		for freed := l.take(name); freed != nil; freed = l.take(name) {
			<-freed
		}
	}
	return func() { l.free(names...) }
}

// TryLock takes name if it is free.
func (l *Locks) TryLock(name string) (unlock func(), ok bool) {
	if l.take(name) != nil {
		return nil, false
	}
	return func() { l.free(name) }, true
}

// take returns nil if it took name, or else a channel that closes when it is freed.
func (l *Locks) take(name string) <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if freed, taken := l.held[name]; taken {
		return freed
	}
	if l.held == nil {
		l.held = map[string]chan struct{}{}
	}
	l.held[name] = make(chan struct{})
	return nil
}

func (l *Locks) free(names ...string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, name := range names {
		close(l.held[name])
		delete(l.held, name)
	}
}

// Listeners are told when something changes.
type Listeners []func()

// OnChange adds a listener, which must not block. Call it before anything runs.
func (l *Listeners) OnChange(listen func()) { *l = append(*l, listen) }

// Notify calls every listener.
func (l *Listeners) Notify() {
	for _, listen := range *l {
		listen()
	}
}
