package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

// statusReport is an object, so that its JSON can grow.
type statusReport struct {
	Drivers []inspect.DriverStatus `json:"drivers"`
}

func (r statusReport) String() string {
	if len(r.Drivers) == 0 {
		return "No sidecar has sent a heartbeat. Check that its pods run, and that they may write Leases.\n"
	}
	return joinPages(r.Drivers)
}

func joinPages[T fmt.Stringer](reports []T) string {
	pages := make([]string, len(reports))
	for i, report := range reports {
		pages[i] = report.String()
	}
	return strings.Join(pages, "\n")
}

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show each node's readiness, volumes and free space, and set-up mistakes", Args: cobra.NoArgs}
	cluster, format := addClusterFlags(cmd), addOutputFlag(cmd)
	drivers := cmd.Flags().StringSlice("driver", nil, "Show only the CSI drivers with these names")
	result := addExitCodeFlag(cmd, "anything needs attention: a node, a claim, a volume or the set-up")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		inspector, err := newInspector(cluster)
		if err == nil && len(*drivers) == 0 {
			*drivers, err = inspector.Drivers(cmd.Context())
		} else if err == nil {
			*drivers, err = knownDrivers(cmd.Context(), inspector, *drivers)
		}
		if err != nil {
			return err
		}
		report := statusReport{Drivers: make([]inspect.DriverStatus, len(*drivers))}
		for i, driver := range *drivers {
			if report.Drivers[i], err = inspector.Status(cmd.Context(), driver); err != nil {
				return err
			}
		}
		return cmp.Or(format.print(cmd, report), result(len(report.Drivers) == 0 || slices.ContainsFunc(report.Drivers, inspect.DriverStatus.Troubled)))
	}
	return cmd
}
