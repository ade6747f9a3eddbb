package standby

import (
	"context"
	"fmt"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
)

const (
	// A process that gets round to fewer than a third of its checks within a window is starved of CPU.
	checkEvery = 200 * time.Millisecond
	window     = 10 * time.Second
)

// AwaitUnfit returns, as the end of a sentence about the process, why it should give up its role. It returns
// nil if ctx ends first. limit is how long a cache may be in trouble. A slow process is better than none, so
// lack of CPU counts only while replaceable says so.
func AwaitUnfit(ctx context.Context, caches cache.Set, limit time.Duration, replaceable func() bool) error {
	start := time.Now()
	checks := 0
	for loop.Pause(ctx, checkEvery) {
		checks++
		if err := caches.Trouble(limit); err != nil {
			return err
		}
		took := time.Since(start)
		if took < window {
			continue
		}
		if due := int(took / checkEvery); checks < due/3 && replaceable() {
			return fmt.Errorf("is starved of CPU: in %s it got round to %d of %d checks", took.Round(time.Second), checks, due)
		}
		start = time.Now()
		checks = 0
	}
	return nil
}
