package cache

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http/httptrace"
	"reflect"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/pager"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
)

const pageSize = 500

// A feed is the side of a cache that the reflector reads from, one call at a time.
type feed[T any] struct {
	cache    *Cache[T]
	selector Selector
	example  runtime.Object
	page     func(context.Context, metav1.ListOptions) (runtime.Object, error)
	watch    func(context.Context, metav1.ListOptions) (watch.Interface, error)
	health   health

	// relisting says that there has been a list, and streaming that a streamed one has been tried since.
	relisting, streaming bool
	// trusted is the connection that the last list or watch came over, unless a request has failed since.
	trusted net.Conn
}

func (s *feed[T]) kind() string { return reflect.TypeOf(s.example).Elem().Name() }

func (s *feed[T]) listed() {
	s.relisting = true
	s.streaming = false
	s.health.recovered()
}

// startList waits for the cache's turn. After an outage, every node would otherwise list at once.
func (s *feed[T]) startList(ctx context.Context) {
	if s.relisting && s.cache.Stagger != nil {
		loop.Pause(ctx, s.cache.Stagger())
	}
	s.health.waiting(nil)
}

// list ignores the reflector's options, whose resource version would make the server ignore the page size.
func (s *feed[T]) list(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
	if !s.streaming { // Otherwise this is the fallback of a list that has had its wait.
		s.startList(ctx)
	}
	s.streaming = false
	// One full list would hold every object in memory untrimmed. The reflector starts over instead.
	pages := pager.ListPager{PageFn: s.trimmedPage, PageSize: cmp.Or(s.cache.PageSize, pageSize), FullListIfExpired: false}
	list, _, err := pages.List(ctx, metav1.ListOptions{LabelSelector: s.selector.Labels, FieldSelector: s.selector.Fields})
	return list, err
}

func (s *feed[T]) trimmedPage(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	page, err := s.page(noting(ctx, &s.trusted), options)
	if err != nil {
		s.health.waiting(err)
		return nil, err
	}
	listMeta := page.(metav1.ListInterface)
	trimmed := &internalversion.List{ListMeta: metav1.ListMeta{ResourceVersion: listMeta.GetResourceVersion(), Continue: listMeta.GetContinue()}}
	err = meta.EachListItemWithAlloc(page, func(item runtime.Object) error {
		if e := s.cache.storeAdapter.trim(item); e.value != nil {
			trimmed.Items = append(trimmed.Items, e)
		}
		return nil
	})
	return trimmed, err
}

// follow starts a streamed list, or resumes a watch.
func (s *feed[T]) follow(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
	o.LabelSelector = s.selector.Labels
	o.FieldSelector = s.selector.Fields
	if ptr.Deref(o.SendInitialEvents, false) {
		s.startList(ctx)
		s.streaming = true
		o.ResourceVersion = "" // The last version that we saw may be gone with a restore.
		return s.watch(noting(ctx, &s.trusted), o)
	}
	s.health.waiting(nil)
	w, err := s.resume(ctx, o)
	if err != nil {
		s.trusted = nil
		s.health.waiting(err)
		return nil, err
	}
	s.health.recovered()
	return w, nil
}

func (s *feed[T]) resume(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
	last := s.trusted
	w, err := s.watch(noting(ctx, &s.trusted), o)
	if err != nil {
		return nil, err
	}
	// A busy server ends watches all the time. One that has not been away in between needs no check.
	if last != nil && last == s.trusted {
		return w, nil
	}
	if err := s.checkVersion(ctx, o.ResourceVersion); err != nil {
		w.Stop()
		return nil, err
	}
	return w, nil
}

// noting returns a context whose requests store the connection that they use.
func noting(ctx context.Context, conn *net.Conn) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { *conn = info.Conn }})
}

// checkVersion fails if the API server is behind what the cache has seen, as it is once etcd has been restored
// from a backup. The server would accept the watch, and send nothing until its versions had caught up.
func (s *feed[T]) checkVersion(ctx context.Context, seen string) error {
	options := metav1.ListOptions{Limit: 1} // With a selector, the server would search every object for one.
	if strings.HasPrefix(s.selector.Fields, "metadata.name=") {
		options.FieldSelector = s.selector.Fields
	}
	page, err := s.page(ctx, options)
	if err != nil {
		return err
	}
	current := page.(metav1.ListInterface).GetResourceVersion()
	if order, err := resourceversion.CompareResourceVersion(current, seen); err != nil || order >= 0 {
		return nil //nolint:nilerr // Versions that cannot be compared prove nothing.
	}
	klog.FromContext(ctx).Info("The resource version has gone back, as after a restore of etcd; listing again", "kind", s.kind(), "seen", seen, "current", current)
	return apierrors.NewResourceExpired("the resource version has gone back")
}

// health says since when a cache has been waiting for the API server in vain.
type health struct {
	mu sync.Mutex
	// since is zero while the cache is up to date.
	since time.Time
	cause error
}

// waiting notes a request, or its failure.
func (h *health) waiting(failure error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.since.IsZero() {
		h.since = time.Now()
	}
	if failure != nil {
		h.cause = failure
	}
}

// progressed notes an object. A list may take as long as it needs, but not if it keeps failing halfway.
func (h *health) progressed() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.since.IsZero() && h.cause == nil {
		h.since = time.Now()
	}
}

func (h *health) recovered() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.since = time.Time{}
	h.cause = nil
}

func (h *health) trouble(limit time.Duration) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.since.IsZero() || time.Since(h.since) < limit {
		return nil
	}
	return cmp.Or(h.cause, errors.New("the API server does not answer"))
}
