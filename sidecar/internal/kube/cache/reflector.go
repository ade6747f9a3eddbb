package cache

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
)

// A Client lists and watches one resource, as every typed client does.
type Client[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// A Selector narrows a cache on the server.
type Selector struct{ Labels, Fields string }

// Named selects the object with this name.
func Named(name string) Selector {
	return Selector{Fields: fields.OneTermEqualSelector("metadata.name", name).String()}
}

type object[O any] interface {
	*O
	runtime.Object
	metav1.Object
}

// Whole is a trim function that keeps all but an object's managed fields.
func Whole[O any, P object[O]](obj P) *O {
	obj.SetManagedFields(nil)
	return obj
}

// New returns an empty cache of the selected objects. trim may change its
// argument, and returns nil to drop the object.
func New[T, O any, P object[O], L runtime.Object](client Client[L], selector Selector, trim func(P) *T) *Cache[T] {
	m := &Cache[T]{items: map[string]*T{}, synced: make(chan struct{})}
	m.markSynced = sync.OnceFunc(func() { close(m.synced) })
	m.feed = &feed[T]{
		cache: m, selector: selector, example: P(new(O)), watch: client.Watch,
		page: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) { return client.List(ctx, o) },
	}
	m.storeAdapter = storeAdapter[T]{cache: m, trim: func(obj any) *entry[T] {
		if trimmed, ok := obj.(*entry[T]); ok {
			return trimmed
		}
		typed := obj.(P)
		m.feed.health.progressed()
		return &entry[T]{key: toolscache.MetaObjectToName(typed).String(), value: trim(typed)}
	}}
	return m
}

// Run follows the API server until ctx ends.
func (m *Cache[T]) Run(ctx context.Context) {
	feed := &toolscache.ListWatch{ListWithContextFunc: m.feed.list, WatchFuncWithContext: m.feed.follow}
	toolscache.NewReflectorWithOptions(feed, m.feed.example, m.storeAdapter, toolscache.ReflectorOptions{
		Name:            m.feed.kind(),
		MinWatchTimeout: 30 * time.Minute, // Long watches keep an idle node's request rate down.
		Backoff:         &wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Cap: 2 * time.Second, Steps: 3, Jitter: 1},
	}).RunWithContext(ctx)
}

// Trouble says why the cache has not been able to follow the API server for longer than limit, or returns nil.
func (m *Cache[T]) Trouble(limit time.Duration) error {
	if err := m.feed.health.trouble(limit); err != nil {
		return fmt.Errorf("cannot list or watch %s objects: %w", m.feed.kind(), err)
	}
	return nil
}

// Load fills the cache once, in place of Run.
func (m *Cache[T]) Load(ctx context.Context) error {
	list, err := m.feed.list(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	return meta.EachListItem(list, func(item runtime.Object) error { return m.storeAdapter.Add(item) })
}

// Add puts one object into a cache that is neither run nor loaded.
func (m *Cache[T]) Add(object runtime.Object) { _ = m.storeAdapter.Add(object) } // It never fails.

// Synced is closed once the cache holds a first full list.
func (m *Cache[T]) Synced() <-chan struct{} { return m.synced }

// A Set is several caches that start together.
type Set []interface {
	Run(context.Context)
	Load(context.Context) error
	Synced() <-chan struct{}
	Trouble(limit time.Duration) error
}

// Load fills every cache once.
func (s Set) Load(ctx context.Context) error {
	for _, m := range s {
		if err := m.Load(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Run follows the API server with every cache until ctx ends.
func (s Set) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, m := range s {
		running.Go(func() { m.Run(ctx) })
	}
	running.Wait()
}

// Trouble returns that of the first cache that has any.
func (s Set) Trouble(limit time.Duration) error {
	for _, m := range s {
		if err := m.Trouble(limit); err != nil {
			return err
		}
	}
	return nil
}

// WaitSynced blocks until every cache is synced or ctx ends.
func (s Set) WaitSynced(ctx context.Context) {
	for _, m := range s {
		select {
		case <-m.Synced():
		case <-ctx.Done():
		}
	}
}

// An entry is a trimmed object on its way through the reflector.
type entry[T any] struct {
	key   string
	value *T
}

func (*entry[T]) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (e *entry[T]) DeepCopyObject() runtime.Object { return e }

// A storeAdapter is the side of a cache that the reflector writes to.
type storeAdapter[T any] struct {
	cache *Cache[T]
	trim  func(any) *entry[T]
}

// Transformer makes the reflector trim a streamed list as it arrives.
func (f storeAdapter[T]) Transformer() toolscache.TransformFunc {
	return func(obj any) (any, error) { return f.trim(obj), nil }
}

func (f storeAdapter[T]) Add(obj any) error {
	e := f.trim(obj)
	f.cache.put(e.key, e.value)
	return nil
}

func (f storeAdapter[T]) Update(obj any) error { return f.Add(obj) }

func (f storeAdapter[T]) Delete(obj any) error {
	e := f.trim(obj)
	for _, handle := range f.cache.witnesses {
		if e.value != nil {
			handle(e.value)
		}
	}
	f.cache.put(e.key, nil)
	return nil
}

func (f storeAdapter[T]) Replace(objects []any, _ string) error {
	f.cache.mu.RLock()
	gone := maps.Clone(f.cache.items)
	f.cache.mu.RUnlock()

	for _, obj := range objects {
		e := f.trim(obj)
		delete(gone, e.key)
		f.cache.put(e.key, e.value)
	}
	for key := range gone {
		f.cache.put(key, nil)
	}
	f.cache.feed.listed()
	f.cache.markSynced()
	return nil
}

func (storeAdapter[T]) Resync() error { return nil }
