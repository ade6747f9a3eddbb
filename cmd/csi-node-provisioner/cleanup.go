package main

import (
	"github.com/spf13/cobra"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

func newCleanupCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "cleanup --driver NAME", Short: "Remove a driver's labels and Leases after uninstalling", Args: cobra.NoArgs}
	cluster := addClusterFlags(cmd)
	var o inspect.CleanupOptions
	driver := cmd.Flags().String("driver", "", "The name of the CSI driver")
	cmd.Flags().BoolVar(&o.DryRun, "dry-run", false, "Only print what would be removed")
	cmd.Flags().BoolVar(&o.Capacity, "capacity", false, "Delete the CSIStorageCapacity objects too; not if external-provisioner has adopted them")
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
		return inspector.Cleanup(cmd.Context(), *driver, o, func(what string) { cmd.Println(verb, what) })
	}
	return cmd
}
