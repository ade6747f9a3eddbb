// Command bench runs the same work against this sidecar and against a peer,
// external-provisioner in node mode, and prints their figures side by side:
//
//	go run ./test/bench --peer PATH [--only burst,latency] [--runs 3]
//
// Everything runs on this machine: a real control plane, a process per sidecar,
// and the drivers inside the benchmark. Times do not carry over to other
// machines, so compare within one run. Each figure is the median of the runs,
// which alternate between the binaries, and each timed run has a fresh control
// plane. Ours runs with capacity, resizing, its journal on disk and a
// coordinator elected among the sidecars; medians per node include that one.
//
// Nothing stands between a sidecar and the API server. Bytes received are rchar
// in /proc/PID/io, and so include TLS framing and the driver's replies. CPU is
// the sum of the threads' schedstat, and memory is RssAnon. Writes come from the
// API server's audit log, refused ones included. A burst's time ends with the
// last claim Bound, and its costs once the sidecars have written their last event.
//
// Volumes on other nodes are copies of a claim and a PV that the control plane
// really bound, put straight into etcd.
package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

func main() {
	// Sidecars that run inside this process would bury the tables.
	klog.SetSlogLogger(slog.New(slog.DiscardHandler))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	o, err := parseOptions(args)
	if err != nil {
		return err
	}
	if o.sidecar == "" {
		if o.sidecar, err = cluster.Build(ctx, cluster.SidecarPackage); err != nil {
			return err
		}
	}
	b := &bench{options: o, out: out}
	for _, name := range o.only {
		b.scenario = name
		start := time.Now()
		if err := scenarios[name](b, ctx); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		b.progress("took %s", time.Since(start).Round(time.Second))
	}
	return nil
}
