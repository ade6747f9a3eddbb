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
		Args: onlyFlags,
		RunE: o.runCoordinator,
	}
	o.addSharedFlags(cmd.Flags())
	cmd.Flags().StringVar(&o.Driver, "driver", "", "The name of the CSI driver.")
	cmd.Flags().StringVar(&o.WebhookConfiguration, "webhook-configuration", "",
		"Name of the ValidatingWebhookConfiguration for evictions, whose CA bundle the coordinator keeps. The webhook is off if empty.")
	cmd.Flags().StringVar(&o.WebhookAddress, "webhook-address", ":9813", "Address at which the eviction webhook listens.")
	return cmd
}

func (o *options) runCoordinator(cmd *cobra.Command, _ []string) error {
	config, err := o.complete(cmd.Flags())
	if err != nil {
		return err
	}
	return sidecar.RunCoordinator(cmd.Context(), config)
}
