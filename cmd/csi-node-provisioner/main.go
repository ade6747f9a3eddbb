// Command csi-node-provisioner turns claims into node-local volumes. It runs
// beside a CSI driver on every node, in place of external-provisioner.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"k8s.io/klog/v2"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	code := run(ctx, os.Args, os.Stdout, os.Stderr)
	klog.Flush()
	os.Exit(code)
}
