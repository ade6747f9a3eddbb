package inspect

import (
	"fmt"
	"math"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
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
	return p.String()
}

// String renders the status for a terminal.
func (s DriverStatus) String() string {
	p := newPage()
	p.line("Driver:\t%s\nCoordinator:\t%s", s.Driver, s.Coordinator.describe())
	p.line("\nNODE\tSTATE\tVOLUMES\tPENDING\tCLASS\tSPACE")
	var pending, stray []string
	for _, n := range s.Nodes {
		head := fmt.Sprintf("%s\t%s\t%d\t%d", n.Node, n.State, n.Volumes, len(n.Pending))
		if len(n.Classes) == 0 {
			p.line("%s\t-\t-", head)
		}
		for _, class := range n.Classes {
			p.line("%s\t%s\t%s", head, class.Class, class.bar())
			head = "\t\t\t"
		}
		for _, claim := range n.Pending {
			pending = append(pending, fmt.Sprintf("%s, on node %s", claim, n.Node))
		}
		for _, id := range n.Orphaned {
			stray = append(stray, fmt.Sprintf("volume %s on node %s has no PV", id, n.Node))
		}
		for _, pv := range n.Missing {
			stray = append(stray, fmt.Sprintf("PV %s has no volume on node %s", pv, n.Node))
		}
	}
	p.list("Pending claims", append(pending, s.Unplaced...))
	p.list("Orphaned or missing", stray)
	p.list("Problems", s.Problems)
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
		return model.Size(c.UsedBytes) + " used"
	}
	filled := barWidth
	if *c.FreeBytes > 0 {
		filled = int(math.Round(barWidth * float64(c.UsedBytes) / (float64(c.UsedBytes) + float64(*c.FreeBytes))))
		filled = min(max(filled, 0), barWidth)
	}
	return fmt.Sprintf("%s%s %s used, %s free", strings.Repeat("█", filled), strings.Repeat("░", barWidth-filled), model.Size(c.UsedBytes), model.Size(*c.FreeBytes))
}
