//go:build linux

// Command mover runs in the pods that copy a volume to another node, and idles in those that hold a drain. Only the coordinator starts it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
)

func main() {
	debug.SetGCPercent(25) // Nearly all of the heap is the tree, which stays.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

var errUsage = errors.New("usage: mover (send FLAGS | receive FLAGS | idle)")

func run(ctx context.Context, args []string, log io.Writer) error {
	if len(args) == 0 {
		return errUsage
	}
	if args[0] == "idle" {
		<-ctx.Done()
		return nil
	}
	var config mover.Config
	flags := flag.NewFlagSet(args[0], flag.ContinueOnError)
	config.AddFlags(flags)
	if err := flags.Parse(args[1:]); err != nil {
		return err
	}
	if config.Name == "" || config.Path == "" {
		return errUsage
	}
	switch args[0] {
	case "receive":
		return config.Receive(ctx, log)
	case "send":
		return config.Send(ctx, log)
	}
	return errUsage
}
