package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"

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

// troubled is also true of a cluster in which no sidecar runs.
func (r statusReport) troubled() bool {
	return len(r.Drivers) == 0 || slices.ContainsFunc(r.Drivers, inspect.DriverStatus.Troubled)
}

type statusCommand struct {
	cluster  clientcmd.ClientConfig
	format   *output
	drivers  []string
	exitCode bool
}

func newStatusCommand() *cobra.Command {
	c := &statusCommand{}
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show each node's readiness, volumes and free space, and set-up mistakes",
		Args:  onlyFlags,
		RunE:  c.run,
	}
	c.cluster = addClusterFlags(cmd)
	c.format = addOutputFlag(cmd)
	cmd.Flags().StringSliceVar(&c.drivers, "driver", nil, "Show only the CSI drivers with these names")
	addExitCodeFlag(cmd, &c.exitCode, "anything needs attention: a node, a claim, a volume or the set-up")
	return cmd
}

func (c *statusCommand) run(cmd *cobra.Command, _ []string) error {
	inspector, err := connect(c.cluster, inspect.New)
	if err != nil {
		return err
	}
	drivers, err := inspector.Drivers(cmd.Context(), c.drivers)
	if err != nil {
		return err
	}
	report := statusReport{Drivers: []inspect.DriverStatus{}}
	for _, driver := range drivers {
		status, err := inspector.Status(cmd.Context(), driver)
		if err != nil {
			return err
		}
		report.Drivers = append(report.Drivers, status)
	}
	if err := c.format.print(cmd, report); err != nil {
		return err
	}
	if c.exitCode && report.troubled() {
		return errTrouble
	}
	return nil
}
