package inspect

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

const barWidth = 20

// A page is text whose tab-separated cells are aligned.
type page struct {
	text  strings.Builder
	cells *tabwriter.Writer
}

func newPage() *page {
	p := &page{}
	p.cells = tabwriter.NewWriter(&p.text, 0, 0, 3, ' ', 0)
	return p
}

func (p *page) line(format string, args ...any) {
	_, _ = fmt.Fprintf(p.cells, format+"\n", args...) // A Builder does not fail.
}

func (p *page) list(title string, items []string) {
	if len(items) > 0 {
		p.line("\n%s:", title)
	}
	for _, item := range items {
		p.line("  - %s", item)
	}
}

func (p *page) String() string {
	_ = p.cells.Flush()
	return p.text.String()
}

// String renders the explanation for a terminal.
func (e Explanation) String() string {
	p := newPage()
	p.line("%s: %s", e.Object, e.Cause)
	if len(e.Nodes) > 0 {
		p.line("\n  NODE\tVERDICT")
	}
	for _, node := range e.Nodes {
		p.line("  %s\t%s", node.Node, node.Detail)
	}
	if e.Advice != "" {
		p.line("\nWhat to do: %s", e.Advice)
	}
	text := p.String()
	for _, item := range e.Items {
		text += "\n" + item.String()
	}
	return text
}

// String renders the status for a terminal.
func (s DriverStatus) String() string {
	p := newPage()
	p.line("Driver:\t%s\nCoordinator:\t%s", s.Driver, s.Coordinator.describe())
	if s.Standby != nil {
		p.line("Standby:\t%s", s.Standby.Holder)
	}
	p.line("\nNODE\tSTATE\tVOLUMES\tPENDING\tCLASS\tSPACE")
	var pending, stray, adoptable []string
	for _, n := range s.Nodes {
		head := fmt.Sprintf("%s\t%s\t%d\t%d", n.Node, n.State, n.Volumes, len(n.Pending))
		if len(n.Classes) == 0 {
			p.line("%s\t-\t-", head)
		}
		for _, class := range n.Classes {
			p.line("%s\t%s\t%s", head, class.Class, class.bar())
			head = "\t\t\t"
		}
		for _, id := range n.Orphaned {
			stray = append(stray, fmt.Sprintf("volume %s on node %s has no PV", id, n.Node))
		}
		if len(n.Displaced) > 0 {
			adoptable = append(adoptable, fmt.Sprintf("node %s has %s whose PVs point elsewhere; run: %s", n.Node, model.Count(len(n.Displaced), "volume"), owner.AdoptCommand(n.Node)))
		} else if n.Unclaimed > 0 {
			adoptable = append(adoptable, fmt.Sprintf("node %s remembers %s with no PV; run: %s", n.Node, model.Count(n.Unclaimed, "volume"), owner.AdoptCommand(n.Node)))
		}
		for _, pv := range n.Missing {
			stray = append(stray, fmt.Sprintf("PV %s has no volume on node %s", pv, n.Node))
		}
	}
	for _, c := range s.PendingClaims {
		pending = append(pending, fmt.Sprintf("%s%s, for %s: %s. %s", c.Claim, state.When(c.Node != "", ", on node "+c.Node), duration.HumanDuration(time.Since(c.Created)), c.Reason, c.Cause))
	}
	p.list("Pending claims", pending)
	var moves, lost []string
	for _, move := range s.Moves {
		moves = append(moves, move.String())
	}
	p.list("Moves", moves)
	for _, n := range s.LostNodes {
		lost = append(lost, n.describe())
	}
	p.list("Lost nodes", lost)
	p.list("To adopt", adoptable)
	p.list("Orphaned or missing", stray)
	p.list("Not audited", s.unaudited())
	p.list("Problems", s.Problems)
	return p.String()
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

// String renders the plan for a terminal.
func (a Adoption) String() string {
	p := newPage()
	if len(a.Steps) == 0 {
		p.line("Every volume of driver %s that node %s knows of has its PV.", a.Driver, a.Node)
		return p.String()
	}
	p.line("Driver %s on node %s:\n\n  ACTION\tCLAIM\tPV\tVOLUME\tWHY", a.Driver, a.Node)
	for _, s := range a.Steps {
		p.line("  %s\t%s\t%s\t%s\t%s", s.Action, cmp.Or(s.Claim, "-"), cmp.Or(s.PV, s.Content, "-"), s.Volume, s.Reason)
	}
	return p.String()
}

func (c *Coordinator) describe() string {
	switch {
	case c == nil || c.Holder == "":
		return "none"
	case !c.Live:
		return fmt.Sprintf("none (%s was last heard from %s ago)", c.Holder, time.Since(c.Renewed).Round(time.Second))
	}
	return c.Holder
}

func (c ClassSpace) bar() string {
	if c.FreeBytes == nil {
		return size(c.RequestedBytes) + " requested"
	}
	return fmt.Sprintf("%s %s requested, %s free", bar(c.RequestedBytes, *c.FreeBytes), size(c.RequestedBytes), size(*c.FreeBytes))
}

// size is the one style of a report's figures: a binary unit, and one decimal place.
func size(bytes int64) string {
	value, unit := float64(bytes)/(1<<20), 0
	for ; value >= 1023.95; unit++ {
		value /= 1024
	}
	return fmt.Sprintf("%.1f%ci", value, "MGTPE"[unit])
}

func bar(full, empty int64) string {
	filled := barWidth
	if empty > 0 {
		filled = min(max(int(math.Round(barWidth*float64(full)/(float64(full)+float64(empty)))), 0), barWidth)
	}
	return strings.Repeat("█", filled) + strings.Repeat("░", barWidth-filled)
}

// String renders the move as one line.
func (m Move) String() string {
	line := fmt.Sprintf("%s/%s  %s → %s  %s", m.Namespace, m.Claim, cmp.Or(m.From, "?"), cmp.Or(m.To, "?"), m.Phase)
	switch {
	case m.TotalBytes > 0 && m.BytesPerSecond > 0:
		left := time.Duration(float64(m.TotalBytes-m.Bytes)/float64(m.BytesPerSecond)) * time.Second
		return fmt.Sprintf("%s  %s %s of %s, %s/s, %s left", line, bar(m.Bytes, m.TotalBytes-m.Bytes), size(m.Bytes), size(m.TotalBytes), size(m.BytesPerSecond), left)
	case m.Message != "":
		return line + ": " + m.Message
	}
	return line
}
