// Package cache keeps some API objects, trimmed and up to date.
//
// It is client-go's reflector with a typed store. A shared informer would do,
// but it cannot drop objects, holds a whole list in memory on servers that do
// not stream one, and stays away for up to a minute after an outage.
package cache

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

// A Cache holds a *T for each object that its trim function keeps, under the
// object's "namespace/name" or "name". Values are shared: never change one.
type Cache[T any] struct {
	storeAdapter storeAdapter[T]
	synced       chan struct{}
	markSynced   func()

	// Stagger, if it is set before Run, says how long to wait before each list but the first.
	Stagger func() time.Duration
	// PageSize, if it is set before Run or Load, is how many objects a list holds untrimmed at once.
	PageSize int64
	feed     *feed[T]

	// delivering keeps changes in order, and handlers from being added in the middle of one.
	delivering sync.Mutex
	mu         sync.RWMutex
	items      map[string]*T
	indexes    []*Index[T]
	handlers   []func(old, current *T)
	witnesses  []func(last *T)
}

// Key returns the key of a namespaced object.
func Key(namespace, name string) string { return namespace + "/" + name }

// Get returns the value under key, or nil.
func (m *Cache[T]) Get(key string) *T {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.items[key]
}

// List returns every value, in no order.
func (m *Cache[T]) List() []*T {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return slices.AppendSeq(make([]*T, 0, len(m.items)), maps.Values(m.items))
}

// Keys returns the keys of the values that match, in no order.
func (m *Cache[T]) Keys(match func(*T) bool) (keys []string) {
	m.mu.RLock()
	items := maps.Clone(m.items) // match may read the cache.
	m.mu.RUnlock()
	for key, value := range items {
		if match(value) {
			keys = append(keys, key)
		}
	}
	return keys
}

// Len returns the number of values.
func (m *Cache[T]) Len() int {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return len(m.items)
}

// OnChange has handle called after each change, with a nil old for an addition and a nil
// current for a removal. What the cache holds already counts as added. handle must not block.
func (m *Cache[T]) OnChange(handle func(old, current *T)) {
	m.delivering.Lock()
	defer m.delivering.Unlock()
	m.handlers = append(m.handlers, handle)
	for _, value := range m.List() {
		handle(nil, value)
	}
}

// OnEach is OnChange for handlers that only need to know which object changed.
func (m *Cache[T]) OnEach(handle func(*T)) {
	m.OnChange(func(old, current *T) { handle(cmp.Or(current, old)) })
}

// OnDeleted has handle called with an object's very last state, if the watch itself
// brings its removal. It is not called for one that a new list no longer has.
func (m *Cache[T]) OnDeleted(handle func(last *T)) { m.witnesses = append(m.witnesses, handle) }

// An Index finds a cache's values by something other than their key.
type Index[T any] struct {
	cache  *Cache[T]
	termOf func(*T) []string
	byTerm map[string]sets.Set[*T]
}

// Index returns an index on the terms that termOf gives.
func (m *Cache[T]) Index(termOf func(*T) []string) *Index[T] {
	index := &Index[T]{cache: m, termOf: termOf, byTerm: map[string]sets.Set[*T]{}}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.indexes = append(m.indexes, index)
	for _, value := range m.items {
		index.replace(nil, value)
	}
	return index
}

// IndexBy is Index for values with one term, or none if it is empty.
func (m *Cache[T]) IndexBy(termOf func(*T) string) *Index[T] {
	return m.Index(func(value *T) []string {
		if term := termOf(value); term != "" {
			return []string{term}
		}
		return nil
	})
}

// Get returns the values that have term, in no order.
func (i *Index[T]) Get(term string) []*T {
	i.cache.mu.RLock()
	defer i.cache.mu.RUnlock()
	return i.byTerm[term].UnsortedList()
}

// Any returns one value that has term, or nil.
func (i *Index[T]) Any(term string) *T {
	i.cache.mu.RLock()
	defer i.cache.mu.RUnlock()
	for value := range i.byTerm[term] {
		return value
	}
	return nil
}

// Count returns how many values have term.
func (i *Index[T]) Count(term string) int {
	i.cache.mu.RLock()
	defer i.cache.mu.RUnlock()
	return len(i.byTerm[term])
}

// Empty reports whether no value has a term.
func (i *Index[T]) Empty() bool {
	i.cache.mu.RLock()
	defer i.cache.mu.RUnlock()
	return len(i.byTerm) == 0
}

// Terms returns every term that some value has.
func (i *Index[T]) Terms() []string {
	i.cache.mu.RLock()
	defer i.cache.mu.RUnlock()
	return slices.Collect(maps.Keys(i.byTerm))
}

func (i *Index[T]) replace(old, current *T) {
	if old != nil {
		for _, term := range i.termOf(old) {
			delete(i.byTerm[term], old)
			if len(i.byTerm[term]) == 0 {
				delete(i.byTerm, term)
			}
		}
	}
	if current != nil {
		for _, term := range i.termOf(current) {
			if i.byTerm[term] == nil {
				i.byTerm[term] = sets.New[*T]()
			}
			i.byTerm[term].Insert(current)
		}
	}
}

// put stores value under key, or removes key if value is nil.
func (m *Cache[T]) put(key string, value *T) {
	m.delivering.Lock()
	defer m.delivering.Unlock()
	m.mu.Lock()
	old := m.items[key]
	if value == nil {
		delete(m.items, key)
	} else {
		m.items[key] = value
	}
	for _, index := range m.indexes {
		index.replace(old, value)
	}
	m.mu.Unlock()

	if old != nil || value != nil {
		for _, handle := range m.handlers {
			handle(old, value)
		}
	}
}
