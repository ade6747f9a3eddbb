package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

func newCleanupCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "cleanup --driver NAME", Short: "Remove a driver's labels and Leases after uninstalling", Args: cobra.NoArgs}
	cluster := addClusterFlags(cmd)
	var o inspect.CleanupOptions
	driver := cmd.Flags().String("driver", "", "The name of the CSI driver")
	cmd.Flags().BoolVar(&o.DryRun, "dry-run", false, "Only print what would be removed; this works while the sidecars run")
	cmd.Flags().BoolVar(&o.Capacity, "capacity", false, "Also delete the driver's CSIStorageCapacity objects; leave this off if external-provisioner has taken them over")
	cobra.CheckErr(cmd.MarkFlagRequired("driver"))
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		inspector, err := newInspector(cluster)
		if err != nil {
			return err
		}
		verb := "Removed"
		if o.DryRun {
			verb = "Would remove"
		}
		// That is how a cleanup ends, so a second one does not fail.
		name, err := inspector.FindDriver(cmd.Context(), *driver)
		if errors.Is(err, inspect.ErrUnknownDriver) {
			cmd.Printf("Nothing to remove: %v.\n", err)
			return nil
		} else if err != nil {
			return err
		}
		return inspector.Cleanup(cmd.Context(), name, o, func(what string) { cmd.Println(verb, what) })
	}
	return cmd
}
