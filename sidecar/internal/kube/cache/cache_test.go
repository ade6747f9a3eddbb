package cache

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
)

// pages serves one object per page, as a server that cannot stream a list would.
type pages []string

func (p pages) List(_ context.Context, o metav1.ListOptions) (*corev1.NodeList, error) {
	i, _ := strconv.Atoi(o.Continue)
	list := &corev1.NodeList{Items: []corev1.Node{{ObjectMeta: metav1.ObjectMeta{Name: p[i]}}}}
	if i+1 < len(p) {
		list.Continue = strconv.Itoa(i + 1)
	}
	return list, nil
}

func (pages) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return watch.NewEmptyWatch(), nil
}

func TestListIsPagedTrimmedAndReplaced(t *testing.T) {
	m := New(pages{"apple", "drop", "avocado", "banana"}, Selector{}, func(n *corev1.Node) *string {
		if n.Name == "drop" {
			return nil
		}
		return &n.Name
	})
	byInitial := m.IndexBy(func(name *string) string { return (*name)[:1] })
	var removed []string
	m.OnChange(func(old, current *string) {
		if current == nil {
			removed = append(removed, *old)
		}
	})
	if err := m.Load(t.Context()); err != nil || len(m.List()) != 3 || byInitial.Count("a") != 2 {
		t.Fatalf("loaded %d, %d under a, with error %v", len(m.List()), byInitial.Count("a"), err)
	}

	// What a fresh list lacks was deleted while the watch was down.
	err := m.storeAdapter.Replace([]any{&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "apple"}}}, "")
	slices.Sort(removed)
	if err != nil || !slices.Equal(removed, []string{"avocado", "banana"}) || !slices.Equal(byInitial.Terms(), []string{"a"}) || byInitial.Count("a") != 1 {
		t.Errorf("removed %v, with terms %v and error %v", removed, byInitial.Terms(), err)
	}
}

// A server has a resource version, and lets the test end its watches.
type server struct {
	version, lists atomic.Int64
	forbidden      atomic.Bool
	watch          atomic.Pointer[watch.FakeWatcher]
}

func (s *server) List(_ context.Context, o metav1.ListOptions) (*corev1.NodeList, error) {
	if s.forbidden.Load() {
		return nil, apierrors.NewForbidden(corev1.Resource("nodes"), "", errors.New("no"))
	}
	if o.Limit == pageSize {
		s.lists.Add(1)
	}
	return &corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: strconv.FormatInt(s.version.Load(), 10)}}, nil
}

func (s *server) Watch(_ context.Context, o metav1.ListOptions) (watch.Interface, error) {
	if o.SendInitialEvents != nil {
		return nil, apierrors.NewBadRequest("lists are not streamed here")
	}
	w := watch.NewFake()
	s.watch.Store(w)
	return w, nil
}

func TestWatchThatEndsIsResumedUnlessTheServerHasGoneBack(t *testing.T) {
	utilruntime.ErrorHandlers = nil // One of them sleeps until a time outside the bubble.
	synctest.Test(t, func(t *testing.T) {
		s := &server{}
		s.version.Store(100)
		m := New(s, Selector{}, Whole[corev1.Node])
		m.Stagger = func() time.Duration { return time.Minute }
		go m.Run(t.Context())
		breakWatch := func(lists int64, within time.Duration) {
			t.Helper()
			time.Sleep(2 * time.Second)
			s.watch.Load().Stop()
			if time.Sleep(within); s.lists.Load() != lists {
				t.Fatalf("%d lists, and not %d", s.lists.Load(), lists)
			}
		}
		breakWatch(1, time.Hour)
		s.version.Store(50)
		breakWatch(1, 59*time.Second)
		if time.Sleep(5 * time.Second); s.lists.Load() != 2 || m.Trouble(time.Second) != nil {
			t.Fatalf("%d lists after its turn has come, with trouble %v", s.lists.Load(), m.Trouble(time.Second))
		}

		s.forbidden.Store(true)
		breakWatch(2, 20*time.Second)
		if err := m.Trouble(15 * time.Second); !apierrors.IsForbidden(err) {
			t.Errorf("its trouble is %v", err)
		}
	})
}

func TestLateHandlersAndIndexesSeeWhatIsThere(t *testing.T) {
	m := New(pages{"apple", "avocado"}, Selector{}, func(n *corev1.Node) *string { return &n.Name })
	if err := m.Load(t.Context()); err != nil {
		t.Fatal(err)
	}
	added := 0
	m.OnEach(func(*string) { added++ })
	if indexed := m.IndexBy(func(name *string) string { return (*name)[:1] }).Count("a"); added != 2 || indexed != 2 {
		t.Errorf("%d added, and %d indexed", added, indexed)
	}
}

// An expiring server has a second page that is always too late. It keeps the requests.
type expiring struct {
	pages
	requests []metav1.ListOptions
}

func (e *expiring) List(ctx context.Context, o metav1.ListOptions) (*corev1.NodeList, error) {
	e.requests = append(e.requests, o)
	if o.Continue != "" {
		return nil, apierrors.NewResourceExpired("too late")
	}
	return e.pages.List(ctx, o)
}

func TestListIsNeverAskedForInOnePiece(t *testing.T) {
	server := &expiring{pages: pages{"apple", "banana"}}
	m := New(server, Selector{Labels: "a=b"}, Whole[corev1.Node])
	if _, err := m.feed.list(t.Context(), metav1.ListOptions{ResourceVersion: "0"}); !apierrors.IsResourceExpired(err) {
		t.Errorf("the list ended with %v", err)
	}
	want := []metav1.ListOptions{{LabelSelector: "a=b", Limit: pageSize}, {LabelSelector: "a=b", Limit: pageSize, Continue: "1"}}
	if !slices.Equal(server.requests, want) {
		t.Errorf("it asked for %+v", server.requests)
	}
}
