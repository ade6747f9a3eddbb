package library

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
)

// An informerShim poses as an informer. The library looks objects up through it, and
// hears of one only when we enqueue it, so that unrelated updates do not defeat its
// backoff. Its own writes to the cache, which can be stale or invented, go nowhere.
type informerShim struct {
	toolscache.SharedIndexInformer // Never started; it backs the methods that are not used.
	store                          lookup
	handler                        toolscache.ResourceEventHandler
}

func newInformerShim(find func(key string) (any, bool)) *informerShim {
	idle := toolscache.NewSharedIndexInformer(&toolscache.ListWatch{}, nil, 0, toolscache.Indexers{})
	return &informerShim{SharedIndexInformer: idle, store: lookup{idle.GetIndexer(), find}}
}

func (w *informerShim) enqueue(object metav1.Object) { w.handler.OnAdd(object, false) }

func (w *informerShim) GetStore() toolscache.Store     { return w.store }
func (w *informerShim) GetIndexer() toolscache.Indexer { return w.store }
func (*informerShim) HasSynced() bool                  { return true }

func (w *informerShim) AddEventHandlerWithResyncPeriod(
	h toolscache.ResourceEventHandler, _ time.Duration,
) (toolscache.ResourceEventHandlerRegistration, error) {
	w.handler = h
	return nil, nil
}

type lookup struct {
	toolscache.Indexer
	find func(key string) (any, bool)
}

func (lookup) Add(any) error    { return nil }
func (lookup) Update(any) error { return nil }

func (l lookup) GetByKey(key string) (any, bool, error) {
	object, found := l.find(key)
	return object, found, nil
}

func (l lookup) ByIndex(_, key string) ([]any, error) {
	if object, found := l.find(key); found {
		return []any{object}, nil
	}
	return nil, nil
}

// anyNode finds every node. Told NotFound, the library would reschedule the claim.
type anyNode struct{}

func (anyNode) List(labels.Selector) ([]*corev1.Node, error) { return nil, nil }
func (anyNode) Get(name string) (*corev1.Node, error) {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}, nil
}

type wrappedClient struct {
	kubernetes.Interface
	core wrappedCore
}

func (c wrappedClient) CoreV1() typedcorev1.CoreV1Interface { return c.core }

type wrappedCore struct {
	typedcorev1.CoreV1Interface
	l *Controller
}

func (c wrappedCore) PersistentVolumes() typedcorev1.PersistentVolumeInterface {
	return wrappedVolumes{c.CoreV1Interface.PersistentVolumes(), c.l}
}

func (c wrappedCore) Events(namespace string) typedcorev1.EventInterface {
	return holdingEvents{c.l.EventAPI.Events(namespace), c.l.events}
}

type wrappedVolumes struct {
	typedcorev1.PersistentVolumeInterface
	l *Controller
}

// Create has nothing left to do. The library would take any PV of the same name
// for its own, so Provision has had the journal write it.
func (wrappedVolumes) Create(_ context.Context, pv *corev1.PersistentVolume, _ metav1.CreateOptions) (*corev1.PersistentVolume, error) {
	return pv, nil
}

// Delete adds the precondition that the library leaves out.
func (v wrappedVolumes) Delete(ctx context.Context, name string, _ metav1.DeleteOptions) error {
	defer v.l.begin()()
	uid, enqueued := v.l.enqueued.Get(name)
	if !enqueued {
		return nil
	}
	err := v.PersistentVolumeInterface.Delete(ctx, name, *metav1.NewPreconditionDeleteOptions(string(uid)))
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func (v wrappedVolumes) Patch(
	ctx context.Context, name string, kind types.PatchType, data []byte, o metav1.PatchOptions, subresources ...string,
) (*corev1.PersistentVolume, error) {
	defer v.l.begin()()
	return v.PersistentVolumeInterface.Patch(ctx, name, kind, data, o, subresources...)
}
