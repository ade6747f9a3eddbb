package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/admin"
)

// adoptReport is an object, so that its JSON can grow.
type adoptReport struct {
	Plans []admin.Adoption `json:"plans"`
}

func (r adoptReport) String() string { return joinPages(r.Plans) }

func (r adoptReport) count(actions ...admin.AdoptionAction) (steps int) {
	for _, plan := range r.Plans {
		steps += plan.Count(actions...)
	}
	return steps
}

type adoptCommand struct {
	cluster         clientcmd.ClientConfig
	format          *output
	drivers, chosen []string
	yes             bool
}

func newAdoptCommand() *cobra.Command {
	c := &adoptCommand{}
	cmd := &cobra.Command{
		Use:   "adopt node/NAME",
		Short: "Give a node's volumes their PVs back, after a rename or a rebuild",
		Long: `Give a node's volumes their PVs back, after the node was renamed or the cluster rebuilt.

Without --yes it only shows the plan. It never deletes data, and can be interrupted and run again.`,
		Example: "  csi-node-provisioner adopt node/worker-7 --yes",
		Args:    cobra.MinimumNArgs(1),
		RunE:    c.run,
	}
	c.cluster = addClusterFlags(cmd)
	c.format = addOutputFlag(cmd)
	cmd.Flags().StringSliceVar(&c.drivers, "driver", nil, "Adopt only the volumes of these drivers")
	cmd.Flags().StringSliceVar(&c.chosen, "choose", nil, "Use the volumes of these PVs, where the plan asks you to decide")
	cmd.Flags().BoolVarP(&c.yes, "yes", "y", false, "Make the changes, and do not only show the plan")
	return cmd
}

func (c *adoptCommand) run(cmd *cobra.Command, args []string) error {
	node, err := parseAdopted(args)
	if err != nil {
		return err
	}
	administrator, err := connect(c.cluster, admin.New)
	if err != nil {
		return err
	}
	plans, err := administrator.PlanAdoptions(cmd.Context(), node, c.drivers, c.chosenPVs())
	if err != nil {
		return err
	}
	report := adoptReport{Plans: plans}
	if err := c.format.print(cmd, report); err != nil {
		return err
	}
	err = c.carryOut(cmd, administrator, report)
	if refused := report.count(admin.RefuseVolume); refused > 0 {
		err = errors.Join(err, fmt.Errorf("refused %d of the volumes, for the reasons in the plan", refused))
	}
	return err
}

func (c *adoptCommand) chosenPVs() (pvs []string) {
	for _, typed := range c.chosen {
		pvs = append(pvs, strings.TrimPrefix(normalize(typed), "pv/"))
	}
	return pvs
}

// carryOut goes on to the next driver's plan if one fails.
func (c *adoptCommand) carryOut(cmd *cobra.Command, administrator *admin.Admin, report adoptReport) error {
	if report.count(admin.ReplacePV, admin.CreatePV, admin.FinishPV, admin.RelabelSnapshot) == 0 {
		return nil
	}
	if !c.yes {
		cmd.PrintErrln("\nNothing was changed. To carry this out, add --yes.")
		return nil
	}
	done := func(s admin.AdoptionStep) { cmd.PrintErrln("Adopted", cmp.Or(s.PV, s.Content)) }
	var errs []error
	for _, plan := range report.Plans {
		errs = append(errs, administrator.Adopt(cmd.Context(), plan, done))
	}
	return errors.Join(errs...)
}

// parseAdopted reads the one node that adopt is given.
func parseAdopted(args []string) (string, error) {
	targets := splitTargets(args)
	if len(targets) > 1 {
		return "", errors.New("adopt takes one node at a time")
	}
	return parseNodeName(targets[0])
}
