package main

import (
	"errors"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/admin"
)

type cleanupCommand struct {
	cluster clientcmd.ClientConfig
	driver  string
	options admin.CleanupOptions
}

func newCleanupCommand() *cobra.Command {
	c := &cleanupCommand{}
	cmd := &cobra.Command{
		Use:   "cleanup --driver NAME",
		Short: "Remove a driver's labels, blockers and Leases after uninstalling",
		Args:  onlyFlags,
		RunE:  c.run,
	}
	c.cluster = addClusterFlags(cmd)
	cmd.Flags().StringVar(&c.driver, "driver", "", "The name of the CSI driver")
	addDryRunFlag(cmd, &c.options.DryRun, "Only print what would be removed; this works while the sidecars run")
	cmd.Flags().BoolVar(&c.options.Capacity, "capacity", false,
		"Also delete the driver's CSIStorageCapacity objects; leave this off if external-provisioner has taken them over")
	cmd.Flags().BoolVar(&c.options.NodesOnly, "nodes-only", false,
		"Remove only the driver's labels and annotations on Nodes, without waiting for its sidecars to stop")
	cobra.CheckErr(cmd.MarkFlagRequired("driver"))
	return cmd
}

func (c *cleanupCommand) run(cmd *cobra.Command, _ []string) error {
	administrator, err := connect(c.cluster, admin.New)
	if err != nil {
		return err
	}
	verb := "Removed"
	if c.options.DryRun {
		verb = "Would remove"
	}
	err = administrator.Cleanup(cmd.Context(), c.driver, c.options, func(what string) { cmd.Println(verb, what) })
	// That is how a cleanup ends, so a second one does not fail.
	if errors.Is(err, admin.ErrUnknownDriver) {
		cmd.Printf("Nothing to remove: %v.\n", err)
		return nil
	}
	return err
}
