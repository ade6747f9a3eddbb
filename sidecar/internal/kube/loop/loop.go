// Package loop runs the project's controllers: handlers enqueue keys, and one
// function per controller makes the world match for a key.
package loop

import (
	"context"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
)

// Sync handles one key. A positive again asks for another call after that
// long; an error asks for one after a growing delay. A Sync never sleeps.
type Sync[K comparable] func(ctx context.Context, key K) (again time.Duration, err error)

// Sooner returns the shorter of two waits. One that is not positive stands for none.
func Sooner(a, b time.Duration) time.Duration {
	if a <= 0 || (b > 0 && b < a) {
		return max(b, 0)
	}
	return a
}

// Options tune a Loop. The zero value is one worker that retries within seconds.
type Options struct {
	// Name labels the workqueue metrics. A loop without one has none.
	Name                 string
	Workers              int
	RetryStart, RetryMax time.Duration
}

// A Loop calls its Sync for each queued key, never twice at once for one key.
type Loop[K comparable] struct {
	queue   workqueue.TypedRateLimitingInterface[K]
	sync    Sync[K]
	workers int
	due     func() []K
}

// New returns a loop that accepts keys at once and handles them in Run.
func New[K comparable](sync Sync[K], o Options) *Loop[K] {
	if o.RetryStart == 0 {
		o.RetryStart, o.RetryMax = 100*time.Millisecond, ResyncPeriod
	}
	limiter := workqueue.NewTypedItemExponentialFailureRateLimiter[K](o.RetryStart, o.RetryMax)
	fair := workqueue.NewTypedWithConfig(workqueue.TypedQueueConfig[K]{Name: o.Name, Queue: &fairQueue[K]{queues: map[string][]K{}}})
	delaying := workqueue.NewTypedDelayingQueueWithConfig(workqueue.TypedDelayingQueueConfig[K]{Name: o.Name, Queue: fair})
	queue := workqueue.NewTypedRateLimitingQueueWithConfig(limiter, workqueue.TypedRateLimitingQueueConfig[K]{DelayingQueue: delaying})
	return &Loop[K]{queue: queue, sync: sync, workers: max(o.Workers, 1)}
}

// Add queues key.
func (l *Loop[K]) Add(key K) { l.queue.Add(key) }

// AddAfter queues key after delay, or sooner if it is already due sooner.
func (l *Loop[K]) AddAfter(key K, delay time.Duration) { l.queue.AddAfter(key, delay) }

// ResyncPeriod is how often a loop looks again at the work that is due.
const ResyncPeriod = 15 * time.Second

// Resync has the keys that due returns queued every ResyncPeriod, so that nothing
// depends on one wake-up. due must read only caches. Call Resync before Run.
func (l *Loop[K]) Resync(due func() []K) { l.due = due }

func (l *Loop[K]) resync(ctx context.Context) {
	for l.due != nil && Pause(ctx, ResyncPeriod) {
		for _, key := range l.due() {
			if l.queue.NumRequeues(key) == 0 { // A key that is failing keeps its backoff.
				l.queue.Add(key)
			}
		}
	}
}

// Run handles keys until ctx ends, and returns once every worker has stopped.
func (l *Loop[K]) Run(ctx context.Context) {
	var workers sync.WaitGroup
	workers.Go(func() { l.resync(ctx) })
	for range l.workers {
		workers.Go(func() { l.work(ctx) })
	}
	<-ctx.Done()
	l.queue.ShutDown()
	workers.Wait()
}

func (l *Loop[K]) work(ctx context.Context) {
	for {
		key, stop := l.queue.Get()
		if stop {
			return
		}
		l.handle(ctx, key)
	}
}

func (l *Loop[K]) handle(ctx context.Context, key K) {
	defer l.queue.Done(key)
	if ctx.Err() != nil {
		return
	}
	again, err := l.sync(ctx, key)
	switch {
	case ctx.Err() != nil:
	case Postponed(err) > 0:
		l.queue.AddAfter(key, Postponed(err))
	case err != nil:
		klog.FromContext(ctx).Error(err, "Sync failed, will retry", "key", key)
		l.queue.AddRateLimited(key)
	default:
		l.queue.Forget(key)
		if again > 0 {
			l.queue.AddAfter(key, again)
		}
	}
}

// A Task is a Loop with a single key: a job that runs at start, on demand and
// whenever it asks to run again.
type Task struct{ *Loop[string] }

const taskKey = "task"

// NewTask returns a task whose first run is already due.
func NewTask(run func(context.Context) (again time.Duration, err error), o Options) Task {
	t := Task{New(func(ctx context.Context, _ string) (time.Duration, error) { return run(ctx) }, o)}
	t.Kick()
	return t
}

// Kick asks for a run now.
func (t Task) Kick() { t.Add(taskKey) }

// KickAfter asks for a run within delay. Requests made meanwhile share it.
func (t Task) KickAfter(delay time.Duration) { t.AddAfter(taskKey, delay) }

// All runs the functions side by side, and returns when all have returned.
func All(ctx context.Context, runs ...func(context.Context)) {
	var running sync.WaitGroup
	for _, run := range runs {
		running.Go(func() { run(ctx) })
	}
	running.Wait()
}

// Named returns run with name on its log lines.
func Named(name string, run func(context.Context)) func(context.Context) {
	return func(ctx context.Context) { run(klog.NewContext(ctx, klog.FromContext(ctx).WithName(name))) }
}

// Pause waits for d, and reports whether ctx is still live.
func Pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// Persist repeats try until it succeeds or ctx ends.
func Persist(ctx context.Context, complaint string, try func() error) error {
	for wait := 250 * time.Millisecond; ; wait = min(2*wait, 4*time.Second) {
		err := try()
		if err == nil {
			return nil
		}
		if ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, complaint)
		}
		if !Pause(ctx, wait) {
			return ctx.Err()
		}
	}
}
