//go:build nodes

package nodes

import (
	"context"
	"os/exec"
	"strings"
)

// apiAddress is that of the kubernetes Service. The control plane's host has it,
// and every other Service's. Machine n is 10.200.0.1n, and its pods are
// in 10.244.n.0/24.
const apiAddress = "10.96.0.1"

// makeSwitch makes the bridge that joins the machines to the control plane.
func makeSwitch(ctx context.Context) error {
	return ip(ctx,
		"link set lo up",
		"address add "+apiAddress+"/32 dev lo",
		"route add local 10.96.0.0/16 dev lo",
		// Without an address of its own, a bridge's changes as ports come and go.
		"link add switch address 02:00:00:00:00:01 type bridge",
		"address add 10.200.0.1/24 dev switch",
		"link set switch up",
	)
}

// unplug cuts a machine's cable, and forgets it so that another can take its address.
func unplug(ctx context.Context, machine string) error {
	return ip(ctx, "link delete "+machine, "neighbour flush dev switch")
}

func ip(ctx context.Context, commands ...string) error {
	cmd := exec.CommandContext(ctx, "ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	_, err := output(cmd)
	return err
}
