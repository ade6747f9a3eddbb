package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
)

func (r *rig) claims(namespace string) typed.PersistentVolumeClaimInterface {
	return r.api.CoreV1().PersistentVolumeClaims(namespace)
}

func (r *rig) createClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*corev1.PersistentVolumeClaim, error) {
	return r.claims(claim.Namespace).Create(ctx, claim, metav1.CreateOptions{})
}

// awaitClaim returns the claim once it has reached a state.
func (r *rig) awaitClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim, state string,
	reached func(*corev1.PersistentVolumeClaim) bool,
) (*corev1.PersistentVolumeClaim, error) {
	what := fmt.Sprintf("claim %s to %s", claim.Name, state)
	err := r.await(ctx, what, pollInterval, func(ctx context.Context) (_ bool, err error) {
		claim, err = r.claims(claim.Namespace).Get(ctx, claim.Name, metav1.GetOptions{})
		return err == nil && reached(claim), err
	})
	return claim, err
}

// watchClaims calls see with each change to a claim, one at a time, until ctx ends.
func (r *rig) watchClaims(ctx context.Context, see func(*corev1.PersistentVolumeClaim)) error {
	changed := func(obj any) { see(obj.(*corev1.PersistentVolumeClaim)) }
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(r.api.CoreV1().RESTClient(), "persistentvolumeclaims", namespace, fields.Everything()),
		ObjectType:    &corev1.PersistentVolumeClaim{},
		Handler: cache.ResourceEventHandlerDetailedFuncs{
			AddFunc: func(obj any, existed bool) {
				if !existed {
					changed(obj)
				}
			},
			UpdateFunc: func(_, obj any) { changed(obj) },
		},
	})
	go informer.RunWithContext(ctx)
	return r.await(ctx, "the watch on claims", pollInterval, func(context.Context) (bool, error) { return informer.HasSynced(), nil })
}

// A stopwatch times claims from their create to the watch event that shows them Bound.
type stopwatch struct {
	rig *rig

	mu             sync.Mutex
	created, bound map[string]time.Time
}

// A workload creates claims through a stopwatch.
type workload func(context.Context, *stopwatch) error

// timeClaims runs work, and returns once all its claims are Bound.
func (r *rig) timeClaims(ctx context.Context, work workload) (*stopwatch, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	s := &stopwatch{rig: r, created: map[string]time.Time{}, bound: map[string]time.Time{}}
	if err := r.watchClaims(ctx, s.see); err != nil {
		return nil, err
	}
	if err := work(ctx, s); err != nil {
		return nil, err
	}
	err := r.await(ctx, "all claims to be Bound", pollInterval, func(context.Context) (bool, error) { return s.pending() == 0, nil })
	if err != nil {
		return nil, fmt.Errorf("%w; %d are not", err, s.pending())
	}
	return s, nil
}

func (s *stopwatch) create(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	s.mu.Lock()
	s.created[claim.Name] = time.Now()
	s.mu.Unlock()
	_, err := s.rig.createClaim(ctx, claim)
	return err
}

// times reports whether a claim was created through the stopwatch. A watch may also show one of an earlier workload.
func (s *stopwatch) times(claim *corev1.PersistentVolumeClaim) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.created[claim.Name].IsZero()
}

func (s *stopwatch) see(claim *corev1.PersistentVolumeClaim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if isBound(claim) && !s.created[claim.Name].IsZero() && s.bound[claim.Name].IsZero() {
		s.bound[claim.Name] = time.Now()
	}
}

func (s *stopwatch) pending() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.created) - len(s.bound)
}

// total is the time from the first create to the last claim Bound.
func (s *stopwatch) total() time.Duration {
	var first, last time.Time
	for name, created := range s.created {
		if first.IsZero() || created.Before(first) {
			first = created
		}
		if s.bound[name].After(last) {
			last = s.bound[name]
		}
	}
	return last.Sub(first)
}

func (s *stopwatch) milliseconds() (each []float64) {
	for name, created := range s.created {
		each = append(each, s.bound[name].Sub(created).Seconds()*1000)
	}
	return each
}
