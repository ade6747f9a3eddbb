package driver

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/status"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
)

// A timedDriver answers its nth probe after latency(n), and exits after life.
type timedDriver struct {
	latency       func(n int64) time.Duration
	timeout, life time.Duration
	probes        atomic.Int64
}

func (d *timedDriver) Probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, d.timeout)
	defer cancel()
	loop.Pause(ctx, d.latency(d.probes.Add(1)))
	return status.FromContextError(ctx.Err()).Err()
}

func (d *timedDriver) WaitForLoss(ctx context.Context) bool { return loop.Pause(ctx, d.life) }

func TestWhenADriverCountsAsLost(t *testing.T) {
	const life, forever = time.Hour + time.Second, 99 * time.Hour
	always := func(latency time.Duration) func(int64) time.Duration {
		return func(int64) time.Duration { return latency }
	}
	second := func(n int64) time.Duration { return map[int64]time.Duration{2: forever}[n] }
	for name, c := range map[string]struct {
		latency       func(int64) time.Duration
		timeout, want time.Duration
	}{
		"it exits":                     {always(0), 10 * time.Second, life},
		"it is slower than the grace":  {always(40 * time.Second), 2 * time.Minute, life},
		"one probe times out":          {second, 10 * time.Second, life},
		"one probe outlasts the grace": {second, 2 * time.Minute, life},
		"it hangs":                     {func(n int64) time.Duration { return time.Duration(min(n, 1)) * forever }, 2 * time.Minute, 30 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				start, d := time.Now(), &timedDriver{latency: c.latency, timeout: c.timeout, life: life}
				_, cause := awaitLoss(t.Context(), d, 10*time.Second, 30*time.Second, c.latency(0))
				if took := time.Since(start); took != c.want || d.probes.Load() > 360 {
					t.Errorf("lost after %s and %d probes, want %s: %v", took, d.probes.Load(), c.want, cause)
				}
			})
		})
	}
}
