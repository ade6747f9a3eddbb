package driver

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
)

// A prober is the part of a driver that shows whether it lives.
type prober interface {
	Probe(context.Context) error
	WaitForLoss(context.Context) bool
}

type probeResult struct {
	err  error
	took time.Duration
}

func probe(ctx context.Context, driver prober) probeResult {
	start := time.Now()
	err := driver.Probe(ctx)
	return probeResult{err, time.Since(start)}
}

// awaitLoss returns once the driver is lost, with the time since when it has been.
//
// A probe may take as long as --timeout, which can exceed the grace. So the next
// one does not wait for it, and the driver is lost only when none has been answered
// for the grace. A driver that is always slow gets twice its last latency.
func awaitLoss(ctx context.Context, driver prober, interval, grace, latency time.Duration) (since time.Time, cause error) {
	var calls sync.WaitGroup
	defer calls.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	results := make(chan probeResult)
	ask := func(call func() probeResult) {
		calls.Go(func() {
			select {
			case results <- call():
			case <-ctx.Done():
			}
		})
	}
	ask(func() probeResult {
		driver.WaitForLoss(ctx)
		return probeResult{err: errors.New("the connection closed")}
	})

	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	answered := time.Now()
	for {
		patience := max(grace, 3*interval, interval+2*latency)
		select {
		case <-ctx.Done():
			return time.Now(), ctx.Err()
		case <-ticker.C:
			ask(func() probeResult { return probe(ctx, driver) })
		case <-time.After(time.Until(answered.Add(patience))):
			return answered, fmt.Errorf("no probe was answered for %s", patience)
		case result := <-results:
			if result.err == nil {
				answered = time.Now()
				latency = result.took
			} else if csiclient.SymptomOf(result.err) != csiclient.Slow {
				return time.Now(), result.err
			}
		}
	}
}
