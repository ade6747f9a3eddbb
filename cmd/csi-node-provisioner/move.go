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
	"k8s.io/client-go/tools/clientcmd"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

// moveReport is an object, so that its JSON can grow.
type moveReport struct {
	Moves []inspect.Move `json:"moves"`
}

func (r moveReport) String() string {
	if len(r.Moves) == 0 {
		return "There is nothing to move.\n"
	}
	return joinPages(r.Moves) + "\n"
}

func (r moveReport) count(match func(inspect.Move) bool) (moves int) {
	for _, move := range r.Moves {
		if match(move) {
			moves++
		}
	}
	return moves
}

func newMoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "move (pvc/NAME | node/NAME)",
		Short: "Move a claim's volume to another node with its data, or empty a node",
		Long: `Move a claim's volume to another node with its data, along with the other claims of its pod. Given a node, move all of its claims.
The bulk is copied while the pod runs, and the pod is then evicted for a last pass. The moves go on if this command is interrupted.`,
		Example: "  csi-node-provisioner move pvc/data-db-0 -n shop --to worker-3\n  csi-node-provisioner move node/worker-7 --dry-run",
		Args:    cobra.RangeArgs(1, 2),
	}
	cluster, format := addClusterFlags(cmd), addOutputFlag(cmd)
	to := cmd.Flags().String("to", "", "The node to move to. By default, the suitable node with the most free space")
	dryRun := cmd.Flags().Bool("dry-run", false, "Only show what would be moved where, and what cannot be")
	cancel := cmd.Flags().Bool("cancel", false, "Call the moves off, and leave the volumes where they are")
	wait := cmd.Flags().Bool("wait", true, "Show progress until the moves have ended")
	cmd.MarkFlagsMutuallyExclusive("cancel", "to")
	cmd.MarkFlagsMutuallyExclusive("cancel", "dry-run")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, target := cmd.Context(), strings.TrimSuffix(strings.ToLower(strings.TrimSpace(*to)), "*")
		inspector, err := newInspector(cluster)
		if err != nil {
			return err
		}
		moves, err := planMoves(ctx, inspector, cluster, strings.Join(args, "/"), strings.TrimPrefix(target, "node/"))
		switch {
		case err != nil:
		case *cancel:
			err = inspector.CancelMoves(ctx, moves)
			moves = slices.DeleteFunc(moves, func(m inspect.Move) bool { return m.Ended() || m.Phase == inspect.MovePlanned })
		case !*dryRun:
			err = inspector.RequestMoves(ctx, moves)
		}
		report := moveReport{append([]inspect.Move{}, moves...)}
		if err == nil && *wait && !*dryRun {
			err = follow(ctx, inspector, report, cmd.ErrOrStderr())
		}
		if err != nil {
			return err
		}
		if err := format.print(cmd, report); err != nil {
			return err
		}
		if left := report.count(func(m inspect.Move) bool { return m.Ended() && !m.Succeeded() }); left > 0 && !*cancel {
			return fmt.Errorf("%d of %d claims stay where they are, for the reasons shown", left, len(moves))
		}
		return nil
	}
	return cmd
}

func planMoves(ctx context.Context, inspector *inspect.Inspector, cluster clientcmd.ClientConfig, target, to string) ([]inspect.Move, error) {
	kind, name, err := parseTarget(target)
	if err == nil && kind.resource.Resource == "persistentvolumeclaims" {
		namespace, _, err := cluster.Namespace()
		if err != nil {
			return nil, err
		}
		return inspector.PlanClaimMove(ctx, namespace, name, to)
	}
	if err == nil && kind.resource.Resource == "nodes" {
		return inspector.PlanNodeMove(ctx, name, to)
	}
	return nil, fmt.Errorf("%q is neither pvc/NAME nor node/NAME", target)
}

// follow shows the moves until all have ended.
func follow(ctx context.Context, inspector *inspect.Inspector, report moveReport, out io.Writer) error {
	board := newBoard(out)
	defer board.clear()
	followed := slices.Clone(report.Moves)
	for report.count(inspect.Move.Ended) < len(report.Moves) {
		board.show(report)
		select {
		case <-ctx.Done():
			return errors.New("interrupted; the moves go on, and the same command shows them again")
		case <-time.After(500 * time.Millisecond):
		}
		if err := inspector.RefreshMoves(ctx, report.Moves); err != nil && ctx.Err() == nil {
			board.say("Cannot read the claims, will retry: " + err.Error())
		}
	}
	// A refused request would otherwise stay, and evict its pod on some later day.
	var refused []inspect.Move
	for n, move := range report.Moves {
		if move.Refused() && !followed[n].Ended() {
			refused = append(refused, move)
		}
	}
	return inspector.CancelMoves(ctx, refused)
}
