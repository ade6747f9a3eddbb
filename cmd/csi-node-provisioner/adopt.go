package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

// adoptReport is an object, so that its JSON can grow.
type adoptReport struct {
	Plans []inspect.Adoption `json:"plans"`
}

func (r adoptReport) String() string { return joinPages(r.Plans) }

func (r adoptReport) count(actions ...inspect.AdoptionAction) (steps int) {
	for _, plan := range r.Plans {
		steps += plan.Count(actions...)
	}
	return steps
}

func newAdoptCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "adopt node/NAME",
		Short: "Give a node's volumes their PVs back, after a rename or a rebuild",
		Long: `Give a node's volumes their PVs back, after the node was renamed or the cluster rebuilt.

Without --yes it only shows the plan. It never deletes data, and can be interrupted and run again.`,
		Example: "  csi-node-provisioner adopt node/worker-7 --yes",
		Args:    cobra.RangeArgs(1, 2),
	}
	cluster, format := addClusterFlags(cmd), addOutputFlag(cmd)
	drivers := cmd.Flags().StringSlice("driver", nil, "Adopt only the volumes of these drivers")
	yes := cmd.Flags().BoolP("yes", "y", false, "Make the changes, and do not only show the plan")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		node, err := parseNode(strings.Join(args, "/"))
		if err != nil {
			return err
		}
		inspector, err := newInspector(cluster)
		if err != nil {
			return err
		}
		report, err := planAdoptions(cmd.Context(), inspector, node, *drivers)
		if err != nil {
			return err
		}
		if err := format.print(cmd, report); err != nil {
			return err
		}
		if changes := report.count(inspect.ReplacePV, inspect.CreatePV, inspect.FinishPV, inspect.RelabelSnapshot); changes > 0 && !*yes {
			cmd.PrintErrln("\nNothing was changed. To carry this out, add --yes.")
		} else if changes > 0 {
			for _, plan := range report.Plans {
				err = errors.Join(err, inspector.Adopt(cmd.Context(), plan, func(s inspect.AdoptionStep) { cmd.PrintErrln("Adopted", cmp.Or(s.PV, s.Content)) }))
			}
		}
		if refused := report.count(inspect.RefuseVolume); refused > 0 {
			err = errors.Join(err, fmt.Errorf("refused %d of the volumes, for the reasons in the plan", refused))
		}
		return err
	}
	return cmd
}

func planAdoptions(ctx context.Context, inspector *inspect.Inspector, node string, drivers []string) (report adoptReport, err error) {
	if len(drivers) == 0 {
		drivers, err = inspector.DriversOn(ctx, node)
	} else {
		drivers, err = knownDrivers(ctx, inspector, drivers)
	}
	if err != nil {
		return report, err
	}
	if len(drivers) == 0 {
		return report, fmt.Errorf("no sidecar has sent a heartbeat from node %s; name the node that has the disk now, once its sidecar runs", node)
	}
	for _, driver := range drivers {
		plan, err := inspector.PlanAdoption(ctx, driver, node)
		if err != nil {
			return report, err
		}
		report.Plans = append(report.Plans, plan)
	}
	return report, nil
}

// parseNode takes "node/NAME", spelled in any way that kubectl takes, or a bare name.
func parseNode(target string) (string, error) {
	kind, name, hasKind := strings.Cut(strings.ToLower(strings.TrimSpace(target)), "/")
	if !hasKind {
		kind, name = "node", kind
	}
	if name = strings.TrimSpace(name); name == "" || !slices.Contains([]string{"no", "node", "nodes"}, strings.TrimSpace(kind)) {
		return "", fmt.Errorf("%q is not node/NAME", target)
	}
	return name, nil
}
