package inspect

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// String renders the explanation for a terminal.
func (e Explanation) String() string {
	p := survey.NewPage()
	p.Line("%s: %s", e.Object, e.Cause)
	if len(e.Nodes) > 0 {
		p.Line("\n  NODE\tVERDICT")
	}
	for _, node := range e.Nodes {
		p.Line("  %s\t%s", node.Node, node.Detail)
	}
	if e.Advice != "" {
		p.Line("\nWhat to do: %s", e.Advice)
	}
	if len(e.Unread) > 0 {
		p.Line("\nNot read: %s.", strings.Join(e.Unread, "; "))
	}
	text := p.String()
	for _, item := range e.Items {
		text += "\n" + item.String()
	}
	return text
}

// String renders the status for a terminal.
func (s DriverStatus) String() string {
	p := survey.NewPage()
	p.Line("Driver:\t%s\nCoordinator:\t%s", s.Driver, describeCoordinator(s.Coordinator))
	if s.Standby != nil {
		p.Line("Standby:\t%s", s.Standby.Holder)
	}
	p.List("Needs attention", describeEach(s.Attention[:min(len(s.Attention), maxExplained)], Explanation.describe))
	if more := len(s.Attention) - maxExplained; more > 0 {
		p.Line("  - and %d more, which -o json lists", more)
	}
	p.List("Problems", s.Problems)
	p.Line("\nNODE\tSTATE\tVOLUMES\tPENDING\tCLASS\tREQUESTED\tFREE")
	for _, n := range s.Nodes {
		n.addRows(p)
	}
	p.List("Held drains", s.heldDrains())
	p.List("Also on the nodes", s.besides())
	p.List("Pending claims", describeEach(s.PendingClaims, PendingClaim.describe))
	p.List("Moves", describeEach(s.Moves, Move.String))
	p.List("Lost nodes", describeEach(s.LostNodes, LostNode.describe))
	p.List("To adopt", s.adoptable())
	p.List("Orphaned or missing", s.strays())
	p.List("Not audited", s.unaudited())
	p.List("At risk", s.risks())
	p.List("Notes", s.Notes)
	return p.String()
}

func describeEach[T any](items []T, describe func(T) string) (lines []string) {
	for _, item := range items {
		lines = append(lines, describe(item))
	}
	return lines
}

// addRows adds a row for each class. The first also describes the node.
func (n NodeStatus) addRows(p *survey.Page) {
	if len(n.Classes) == 0 {
		p.Line("%s\t%s\t%s\t%d\t-\t-\t-", n.Node, n.stateCell(), n.volumesCell(), len(n.Pending))
		return
	}
	first := n.Classes[0]
	p.Line("%s\t%s\t%s\t%d\t%s\t%s\t%s", n.Node, n.stateCell(), n.volumesCell(), len(n.Pending), first.Class, survey.Size(first.RequestedBytes), first.free())
	for _, class := range n.Classes[1:] {
		p.Line("\t\t\t\t%s\t%s\t%s", class.Class, survey.Size(class.RequestedBytes), class.free())
	}
}

func (e Explanation) describe() string {
	where := state.When(e.Namespace != "", " in "+e.Namespace)
	return strings.TrimSpace(fmt.Sprintf("%s%s: %s %s", e.Object, where, e.Cause, e.Advice))
}

func (n NodeStatus) stateCell() string {
	return n.State + state.When(n.Cordoned, ", cordoned") + state.When(n.Drain != nil && n.Drain.Waiting, ", held")
}

func (s DriverStatus) heldDrains() (lines []string) {
	for _, n := range s.Nodes {
		if n.Drain != nil && n.Drain.Waiting {
			lines = append(lines, n.Drain.Cause+" "+n.Drain.Advice)
		}
	}
	return lines
}

func (c PendingClaim) describe() string {
	where := state.When(c.Node != "", ", on node "+c.Node)
	return fmt.Sprintf("%s%s, for %s: %s. %s", c.Claim, where, duration.HumanDuration(time.Since(c.Created)), c.Reason, c.Cause)
}

func (s DriverStatus) adoptable() (lines []string) {
	for _, n := range s.Nodes {
		var what string
		switch {
		case len(n.Displaced) > 0:
			what = "has " + model.Count(len(n.Displaced), "volume") + " whose PVs point elsewhere"
		case n.Unclaimed > 0:
			what = "remembers " + model.Count(n.Unclaimed, "volume") + " with no PV"
		default:
			continue
		}
		lines = append(lines, fmt.Sprintf("node %s %s; run: %s", n.Node, what, owner.AdoptCommand(n.Node)))
	}
	return lines
}

func (s DriverStatus) strays() (lines []string) {
	for _, n := range s.Nodes {
		for _, id := range n.Orphaned {
			lines = append(lines, fmt.Sprintf("volume %s on node %s has no PV", id, n.Node))
		}
		for _, pv := range n.Missing {
			lines = append(lines, fmt.Sprintf("PV %s has no volume on node %s", pv, n.Node))
		}
	}
	return lines
}

// volumesCell is a plain 0 only for a node on which nothing was found.
func (n NodeStatus) volumesCell() string {
	if others, _ := n.besides(); others > 0 {
		return fmt.Sprintf("%d+%d", n.Volumes, others)
	}
	return strconv.Itoa(n.Volumes)
}

func (s DriverStatus) besides() (lines []string) {
	for _, n := range s.Nodes {
		if count, what := n.besides(); count > 0 {
			lines = append(lines, fmt.Sprintf("node %s has %s", n.Node, what))
		}
	}
	if s.Uncounted != "" {
		lines = append(lines, s.Uncounted)
	}
	return lines
}

func (s DriverStatus) risks() (lines []string) {
	var exposed []string
	for _, n := range s.Nodes {
		if n.AtRisk {
			exposed = append(exposed, n.Node)
		}
	}
	if len(exposed) > 0 {
		lines = append(lines, fmt.Sprintf("an autoscaler may remove %s with data: %s; allow patch on nodes, or run: kubectl annotate --overwrite node NODE %s=true %s=true",
			model.Count(len(exposed), "node"), model.FirstFew(exposed), names.ScaleDownDisabled, names.DoNotDisrupt))
	}
	for _, n := range s.Nodes {
		if n.Drain != nil && !n.Drain.Held {
			lines = append(lines, n.Drain.Cause+" "+n.Drain.Advice)
		}
	}
	if len(s.Unpinned) > 0 {
		lines = append(lines, fmt.Sprintf("a pod may start away from the data of %s: %s; see \"Pinning\" in docs/drivers.md",
			model.Count(len(s.Unpinned), "PV"), model.FirstFew(s.Unpinned)))
	}
	return lines
}

// unaudited says each reason once, since it is usually the same on every node.
func (s DriverStatus) unaudited() (lines []string) {
	counts := map[string]int{}
	for _, n := range s.Nodes {
		if n.AuditOff != "" {
			counts[n.AuditOff]++
		}
	}
	for _, why := range slices.Sorted(maps.Keys(counts)) {
		lines = append(lines, fmt.Sprintf("the audit is off on %s, as %s; orphaned and missing volumes may go unnoticed", model.Count(counts[why], "node"), why))
	}
	return lines
}

func (n LostNode) describe() string {
	text := fmt.Sprintf("%s, with %s", cmp.Or(n.Node, "an unnamed node"), model.Count(n.Volumes, "volume"))
	if len(n.Claims) > 0 {
		text += ", for " + strings.Join(n.Claims, ", ")
	}
	if len(n.SeenOn) > 0 {
		text += fmt.Sprintf("; its disk is on node %s, so run: %s", n.SeenOn[0], owner.AdoptCommand(n.SeenOn[0]))
	}
	return text
}

func describeCoordinator(c *survey.Coordinator) string {
	switch {
	case c == nil || c.Holder == "":
		return "none"
	case !c.Live:
		return fmt.Sprintf("none (%s was last heard from %s ago)", c.Holder, time.Since(c.Renewed).Round(time.Second))
	}
	return c.Holder
}

// free is not set against the requests: on a thin pool, or without quotas, the two do not add up to anything.
func (c ClassSpace) free() string {
	if c.FreeBytes == nil {
		return "unknown"
	}
	return survey.Size(*c.FreeBytes)
}
