package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/admin"
)

// moveReport is an object, so that its JSON can grow.
type moveReport struct {
	Moves []admin.Move `json:"moves"`
}

func (r moveReport) String() string {
	if len(r.Moves) == 0 {
		return "There is nothing to move.\n"
	}
	return joinPages(r.Moves) + "\n"
}

func (r moveReport) count(match func(admin.Move) bool) (moves int) {
	for _, move := range r.Moves {
		if match(move) {
			moves++
		}
	}
	return moves
}

type moveCommand struct {
	cluster                clientcmd.ClientConfig
	format                 *output
	to                     string
	planOnly, cancel, wait bool
}

func newMoveCommand() *cobra.Command {
	c := &moveCommand{}
	cmd := &cobra.Command{
		Use:   "move (pvc/NAME | node/NAME)",
		Short: "Move a claim's volume to another node with its data, or empty a node",
		Long: `Move a claim's volume to another node with its data, along with the other claims of its pod. Given a node, move all of its claims,
or with --namespace only those of that namespace.
The bulk is copied while the pod runs, and the pod is then evicted for a last pass. The moves go on if this command is interrupted.`,
		Example:     "  csi-node-provisioner move pvc/data-db-0 -n shop --to worker-3\n  csi-node-provisioner move node/worker-7 --dry-run",
		Args:        cobra.MinimumNArgs(1),
		Annotations: map[string]string{takesNamespace: "true"},
		RunE:        c.run,
	}
	c.cluster = addClusterFlags(cmd)
	c.format = addOutputFlag(cmd)
	cmd.Flags().StringVar(&c.to, "to", "", "The node to move to. By default, the suitable node with the most free space")
	addDryRunFlag(cmd, &c.planOnly, "Only show what would be moved where, and what cannot be")
	cmd.Flags().BoolVar(&c.cancel, "cancel", false, "Call the moves off, and leave the volumes where they are")
	cmd.Flags().BoolVar(&c.wait, "wait", true, "Show progress until the moves have ended")
	cmd.MarkFlagsMutuallyExclusive("cancel", "to")
	cmd.MarkFlagsMutuallyExclusive("cancel", "dry-run")
	return cmd
}

func (c *moveCommand) run(cmd *cobra.Command, args []string) error {
	moved, err := parseMoved(args)
	if err != nil {
		return err
	}
	destination, err := parseDestination(c.to)
	if err != nil {
		return err
	}
	administrator, err := connect(c.cluster, admin.New)
	if err != nil {
		return err
	}
	moves, err := planMoves(cmd, administrator, c.cluster, moved, destination)
	if err != nil {
		return err
	}
	report := moveReport{Moves: append([]admin.Move{}, moves...)} // In JSON, no moves are [] and not null.
	if !c.planOnly {
		if err := c.carryOut(cmd, administrator, &report); err != nil {
			return err
		}
	}
	if err := c.format.print(cmd, report); err != nil {
		return err
	}
	left := report.count(func(m admin.Move) bool { return m.Ended() && !m.Succeeded() })
	if left > 0 && !c.cancel {
		return fmt.Errorf("%d of %d claims stay where they are, for the reasons shown", left, len(report.Moves))
	}
	return nil
}

// carryOut asks for the moves or calls them off, and keeps the report up to date.
func (c *moveCommand) carryOut(cmd *cobra.Command, administrator *admin.Admin, report *moveReport) (err error) {
	ctx := cmd.Context()
	if c.cancel {
		err = administrator.CancelMoves(ctx, report.Moves)
		report.Moves = slices.DeleteFunc(report.Moves, func(m admin.Move) bool { return m.Ended() || m.Phase == admin.MovePlanned })
	} else {
		for _, m := range report.Moves {
			if m.Plan.Surprising() {
				cmd.PrintErrln(m)
			}
		}
		err = administrator.RequestMoves(ctx, report.Moves)
	}
	if err != nil || !c.wait {
		return err
	}
	return follow(ctx, administrator, *report, cmd.ErrOrStderr())
}

// parseMoved reads the one claim or node that move is given.
func parseMoved(args []string) (target, error) {
	typed := splitTargets(args)
	moved, err := parseTarget(typed[0])
	switch {
	case err != nil:
		return target{}, err
	case moved.kind != claimKind && moved.kind != nodeKind:
		return target{}, fmt.Errorf("%q is neither pvc/NAME nor node/NAME", typed[0])
	case len(typed) > 1:
		last := strings.TrimSpace(args[len(args)-1])
		return target{}, fmt.Errorf("move takes one claim or node; if %[1]s is the node to move to, write --to %[1]s", last)
	}
	return moved, nil
}

// parseDestination reads --to, and returns "" for any node.
func parseDestination(typed string) (string, error) {
	if to := normalize(typed); to == "" || to == "*" {
		return "", nil
	}
	node, err := parseNodeName(typed)
	if err != nil {
		return "", fmt.Errorf("--to: %w", err)
	}
	return node, nil
}

func planMoves(cmd *cobra.Command, administrator *admin.Admin, cluster clientcmd.ClientConfig, moved target, to string) ([]admin.Move, error) {
	namespace, _, err := cluster.Namespace()
	switch {
	case err != nil:
		return nil, err
	case moved.kind == claimKind:
		return administrator.PlanClaimMove(cmd.Context(), namespace, moved.name, to)
	case !cmd.Flags().Changed("namespace"):
		// The kubeconfig's namespace does not count, or a node would pass for empty.
		namespace = metav1.NamespaceAll
	}
	moves, others, err := administrator.PlanNodeMove(cmd.Context(), namespace, moved.name, to)
	if others > 0 {
		cmd.PrintErrf("Warning: only namespace %s is moved. Claims of other namespaces on node %s: %d.\n", namespace, moved.name, others)
	}
	return moves, err
}

// follow shows the moves until all have ended.
func follow(ctx context.Context, administrator *admin.Admin, report moveReport, out io.Writer) error {
	board := newBoard(out)
	defer board.clear()
	followed := slices.Clone(report.Moves)
	for report.count(admin.Move.Ended) < len(report.Moves) {
		board.show(report)
		select {
		case <-ctx.Done():
			return errors.New("interrupted; the moves go on, and the same command shows them again")
		case <-time.After(500 * time.Millisecond):
		}
		if err := administrator.RefreshMoves(ctx, report.Moves); err != nil && ctx.Err() == nil {
			board.say("Cannot read the claims, will retry: " + err.Error())
		}
	}
	// A refused request would otherwise stay, and evict its pod on some later day.
	var refused []admin.Move
	for n, move := range report.Moves {
		if move.Refused() && !followed[n].Ended() {
			refused = append(refused, move)
		}
	}
	return administrator.CancelMoves(ctx, refused)
}
