//go:build linux

// Command mover runs in the pods that copy a volume to another node. Only the coordinator starts it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

var errUsage = errors.New("usage: mover (send | receive) FLAGS")

func run(ctx context.Context, args []string) error {
	if len(args) == 0 {
		return errUsage
	}
	var pass mover.Pass
	flags := flag.NewFlagSet(args[0], flag.ContinueOnError)
	pass.AddFlags(flags)
	if err := flags.Parse(args[1:]); err != nil {
		return err
	}
	if pass.Name == "" || pass.Path == "" {
		return errUsage
	}

	switch args[0] {
	case "receive":
		return pass.Receive(ctx, os.Stdout)
	case "send":
		self, err := os.Executable()
		if err != nil {
			return err
		}
		return pass.Send(ctx, append([]string{self, "connect"}, pass.Args()...), os.Stdout)
	case "connect": // rsync adds a host's name and its command.
		return pass.Connect(ctx, flags.Args()[min(flags.NArg(), 1):], os.Stdin, os.Stdout)
	}
	return errUsage
}
