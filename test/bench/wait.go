package main

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const (
	pollInterval = 50 * time.Millisecond
	// clients is how many requests the benchmark has under way at once.
	clients = 16

	// A process is idle once it uses no more than idleCPU and idleKiB in idleTime.
	idleTime = time.Second
	idleKiB  = 16
	idleCPU  = 25 * time.Millisecond
)

// await polls until done, and fails at once if a sidecar has exited.
func (r *rig) await(ctx context.Context, what string, interval time.Duration, done wait.ConditionWithContextFunc) error {
	err := wait.PollUntilContextTimeout(ctx, interval, r.bench.timeout, true, func(ctx context.Context) (bool, error) {
		for _, s := range r.running {
			if code, exited := s.ExitCode(); exited {
				return false, fmt.Errorf("a sidecar exited with code %d:\n%s", code, s.LogTail(20))
			}
		}
		return done(ctx)
	})
	if err != nil {
		return fmt.Errorf("wait for %s: %w", what, err)
	}
	return nil
}

// awaitIdle returns once all the processes are idle together.
func (r *rig) awaitIdle(ctx context.Context, processes ...*cluster.Process) error {
	return r.await(ctx, "processes to go idle", pollInterval, func(ctx context.Context) (bool, error) {
		costs, err := costOf(func() error { return pause(ctx, idleTime) }, processes...)
		for _, cost := range costs {
			if cost.cpuSeconds > idleCPU.Seconds() || cost.receivedKiB > idleKiB {
				return false, err
			}
		}
		return true, err
	})
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}

// inParallel calls do for each number below count. The first failure stops the rest.
func inParallel(ctx context.Context, count int, do func(context.Context, int) error) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(clients)
	for i := range count {
		g.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			return do(ctx, i)
		})
	}
	return g.Wait()
}
