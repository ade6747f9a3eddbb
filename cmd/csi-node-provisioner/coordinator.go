package main

import (
	"github.com/spf13/cobra"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar"
)

func newCoordinatorCommand() *cobra.Command {
	o := newOptions()
	cmd := &cobra.Command{
		Use:   "coordinator --driver NAME",
		Short: "Run a driver's coordinator on its own",
		Long: `Run a driver's coordinator on its own, for least privilege or for node pools that
scale to zero. Give the sidecars --coordinator=false, and both the same NAMESPACE.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			config, err := o.complete(cmd.Flags())
			if err != nil {
				return err
			}
			return sidecar.RunCoordinator(cmd.Context(), config)
		},
	}
	o.addSharedFlags(cmd.Flags())
	cmd.Flags().StringVar(&o.Driver, "driver", "", "The name of the CSI driver.")
	return cmd
}
