package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar"
)

// version is set by the linker in release builds.
var version string

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return cmp.Or(version, info.Main.Version, "(devel)")
	}
	return cmp.Or(version, "(devel)")
}

// run runs the command line in argv, whose first word is the program's name, and returns the exit code.
func run(ctx context.Context, argv []string, stdout, stderr io.Writer) int {
	out, errOut := textWriter{stdout}, textWriter{stderr}
	err := execute(ctx, argv, out, errOut)
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errTrouble):
		return 2
	default:
		_, _ = fmt.Fprintln(errOut, "Error:", err) // There is nowhere else to say it.
		return 1
	}
}

func execute(ctx context.Context, argv []string, out, errOut textWriter) error {
	root := newRootCommand()
	args := argv[1:]
	// kubectl finds a plugin, and its completer, by these names.
	switch program := filepath.Base(argv[0]); {
	case strings.HasPrefix(program, "kubectl_complete-"):
		root = newPluginCommand(root.Use)
		args = append([]string{cobra.ShellCompRequestCmd}, args...)
	case strings.HasPrefix(program, "kubectl-"):
		root = newPluginCommand(root.Use)
	}
	root.AddCommand(newExplainCommand(), newStatusCommand(), newMoveCommand(), newAdoptCommand(), newCleanupCommand(), newVersionCommand())
	root.Version = buildVersion()
	root.SilenceUsage, root.SilenceErrors = true, true
	root.SetVersionTemplate("{{.Name}} {{.Version}}\n")
	root.SetArgs(args)
	root.SetOut(out)
	root.SetErr(errOut)
	cmd, _, _ := root.Find(args) // ExecuteContext reports a command that does not exist.
	if err := checkDetachedValues(cmd, args); err != nil {
		return err
	}
	return root.ExecuteContext(ctx)
}

// newPluginCommand is the root under kubectl, which runs no daemon.
func newPluginCommand(name string) *cobra.Command {
	return &cobra.Command{
		Use:         name,
		Short:       "Look into csi-node-provisioner's claims, volumes and nodes",
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl " + name},
	}
}

func newVersionCommand() *cobra.Command {
	return &cobra.Command{Use: "version", Short: "Print the version", Args: cobra.NoArgs, Run: printVersion}
}

func printVersion(cmd *cobra.Command, _ []string) { cmd.Println(cmd.Root().Name(), buildVersion()) }

func newRootCommand() *cobra.Command {
	o := newOptions()
	root := &cobra.Command{
		Use:   "csi-node-provisioner",
		Short: "Provision node-local volumes for the CSI driver on this node",
		Long: `Provision node-local volumes for the CSI driver on this node.

It takes the flags of external-provisioner --node-deployment, and the same
environment: NODE_NAME, and NAMESPACE and POD_NAME for --enable-capacity.`,
		RunE: o.runSidecar,
	}
	o.addSharedFlags(root.Flags())
	o.addSidecarFlags(root.Flags())
	addObsoleteFlags(root.Flags())
	root.AddCommand(newCoordinatorCommand())
	return root
}

func (o *options) runSidecar(cmd *cobra.Command, _ []string) error {
	config, err := o.complete(cmd.Flags())
	if err != nil {
		return err
	}
	// A sidecar mostly waits. More threads would cost it CPU, and memory for each core of the node.
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(1)
	}
	relaxTimers()
	return sidecar.Run(cmd.Context(), config)
}
