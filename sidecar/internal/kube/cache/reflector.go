package cache

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
)

const (
	pageSize = 500
	// Long watches keep an idle node's request rate down.
	minWatchTime = 30 * time.Minute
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
	m.storeAdapter = storeAdapter[T]{
		cache:    m,
		selector: selector,
		example:  P(new(O)),
		watch:    client.Watch,
		page: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			return client.List(ctx, o)
		},
		trim: func(obj any) *entry[T] {
			if trimmed, ok := obj.(*entry[T]); ok {
				return trimmed
			}
			typed := obj.(P)
			return &entry[T]{key: toolscache.MetaObjectToName(typed).String(), value: trim(typed)}
		},
	}
	return m
}

// Run follows the API server until ctx ends.
func (m *Cache[T]) Run(ctx context.Context) {
	source := &toolscache.ListWatch{
		ListWithContextFunc: m.storeAdapter.list,
		WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
			o.LabelSelector, o.FieldSelector = m.storeAdapter.selector.Labels, m.storeAdapter.selector.Fields
			return m.storeAdapter.watch(ctx, o)
		},
	}
	toolscache.NewReflectorWithOptions(source, m.storeAdapter.example, m.storeAdapter, toolscache.ReflectorOptions{
		Name:            fmt.Sprintf("%T", m.storeAdapter.example),
		MinWatchTimeout: minWatchTime,
		Backoff:         &wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Cap: 2 * time.Second, Steps: 3, Jitter: 1},
	}).RunWithContext(ctx)
}

// Load fills the cache once, in place of Run.
func (m *Cache[T]) Load(ctx context.Context) error {
	list, err := m.storeAdapter.list(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	return meta.EachListItem(list, func(item runtime.Object) error { return m.storeAdapter.Add(item) })
}

// Synced is closed once the cache holds a first full list.
func (m *Cache[T]) Synced() <-chan struct{} { return m.synced }

// A Set is several caches that start together.
type Set []interface {
	Run(context.Context)
	Load(context.Context) error
	Synced() <-chan struct{}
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

// A storeAdapter is the side of a cache that the reflector sees.
type storeAdapter[T any] struct {
	cache    *Cache[T]
	selector Selector
	example  runtime.Object
	page     func(context.Context, metav1.ListOptions) (runtime.Object, error)
	watch    func(context.Context, metav1.ListOptions) (watch.Interface, error)
	trim     func(any) *entry[T]
}

// list trims page by page. It ignores the reflector's options, whose resource
// version would make the server ignore the page size.
func (f storeAdapter[T]) list(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
	all := &internalversion.List{}
	options := metav1.ListOptions{LabelSelector: f.selector.Labels, FieldSelector: f.selector.Fields, Limit: pageSize}
	for {
		page, err := f.page(ctx, options)
		if err != nil {
			return nil, err
		}
		err = meta.EachListItemWithAlloc(page, func(item runtime.Object) error {
			if e := f.trim(item); e.value != nil {
				all.Items = append(all.Items, e)
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
		listMeta := page.(metav1.ListInterface)
		if options.Continue = listMeta.GetContinue(); options.Continue == "" {
			all.ResourceVersion = listMeta.GetResourceVersion()
			return all, nil
		}
	}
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
	f.cache.markSynced()
	return nil
}

func (storeAdapter[T]) Resync() error { return nil }
