package sidecar

import (
	"context"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
)

// A runner works until its context ends.
type runner = func(context.Context)

// follow runs the caches and, once they are full, the parts. The caches go on
// until the parts have drained their work.
func follow(ctx context.Context, caches cache.Set, parts ...func(context.Context)) {
	watching, stop := context.WithCancel(context.WithoutCancel(ctx))
	loop.All(watching, caches.Run, func(context.Context) {
		defer stop()
		caches.WaitSynced(ctx)
		loop.All(ctx, parts...) // If ctx has ended, this only shuts their queues down.
	})
}
