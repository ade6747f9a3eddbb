package main

import (
	"cmp"
	"context"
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

// run runs the command line in argv, whose first word is the program's name.
func run(ctx context.Context, argv []string, out io.Writer) error {
	root, args := newRootCommand(), argv[1:]
	// kubectl finds a plugin, and its completer, by these names.
	switch program := filepath.Base(argv[0]); {
	case strings.HasPrefix(program, "kubectl_complete-"):
		args = append([]string{cobra.ShellCompRequestCmd}, args...)
		fallthrough
	case strings.HasPrefix(program, "kubectl-"):
		root = &cobra.Command{
			Use:         root.Use,
			Short:       "Look into csi-node-provisioner's claims, volumes and nodes",
			Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl " + root.Use},
		}
	}
	root.AddCommand(newExplainCommand(), newStatusCommand(), newMoveCommand(), newAdoptCommand(), newCleanupCommand(), newVersionCommand())
	root.Version, root.SilenceUsage, root.SilenceErrors = buildVersion(), true, true
	root.SetVersionTemplate("{{.Name}} {{.Version}}\n")
	root.SetArgs(args)
	root.SetOut(out)
	return root.ExecuteContext(ctx)
}

func newVersionCommand() *cobra.Command {
	return &cobra.Command{Use: "version", Short: "Print the version", Args: cobra.NoArgs, Run: func(cmd *cobra.Command, _ []string) {
		cmd.Println(cmd.Root().Name(), buildVersion())
	}}
}

func newRootCommand() *cobra.Command {
	o := newOptions()
	root := &cobra.Command{
		Use:   "csi-node-provisioner",
		Short: "Provision node-local volumes for the CSI driver on this node",
		Long: `Provision node-local volumes for the CSI driver on this node.

It takes the flags of external-provisioner --node-deployment, and the same
environment: NODE_NAME, and NAMESPACE and POD_NAME for --enable-capacity.`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			config, err := o.complete(cmd.Flags())
			if err != nil {
				return err
			}
			// A sidecar mostly waits. More threads would cost it CPU, and memory for each core of the node.
			if os.Getenv("GOMAXPROCS") == "" {
				runtime.GOMAXPROCS(1)
			}
			return sidecar.Run(cmd.Context(), config)
		},
	}
	o.addSharedFlags(root.Flags())
	o.addSidecarFlags(root.Flags())
	addObsoleteFlags(root.Flags())
	root.AddCommand(newCoordinatorCommand())
	return root
}
