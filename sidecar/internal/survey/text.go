package survey

import (
	"fmt"
	"math"
	"reflect"
	"strings"
	"text/tabwriter"
)

const barWidth = 20

// A Page is text whose tab-separated cells are aligned.
type Page struct {
	text  strings.Builder
	cells *tabwriter.Writer
}

// NewPage returns an empty page.
func NewPage() *Page {
	p := &Page{}
	p.cells = tabwriter.NewWriter(&p.text, 0, 0, 3, ' ', 0)
	return p
}

// Line takes its layout from format alone, so that what tenants and nodes wrote cannot pass for a line or a cell of ours.
func (p *Page) Line(format string, args ...any) {
	for i, arg := range args {
		if value := reflect.ValueOf(arg); value.Kind() == reflect.String {
			args[i] = oneLine(value.String())
		}
	}
	_, _ = fmt.Fprintf(p.cells, format+"\n", args...) // A Builder does not fail.
}

// oneLine replaces the characters that end a line or a cell.
var oneLine = strings.NewReplacer("\n", " ", "\t", " ", "\v", " ", "\f", " ").Replace

// List adds a titled list, unless it is empty.
func (p *Page) List(title string, items []string) {
	if len(items) > 0 {
		p.Line("\n%s:", title)
	}
	for _, item := range items {
		p.Line("  - %s", item)
	}
}

func (p *Page) String() string {
	_ = p.cells.Flush()
	return p.text.String()
}

// Size is the one style of a report's figures: a binary unit, and one decimal place.
func Size(bytes int64) string {
	value, unit := float64(bytes)/(1<<20), 0
	for ; value >= 1023.95; unit++ {
		value /= 1024
	}
	return fmt.Sprintf("%.1f%ci", value, "MGTPE"[unit])
}

// Bar draws how full something is.
func Bar(full, empty int64) string {
	filled := barWidth
	if empty > 0 {
		filled = min(max(int(math.Round(barWidth*float64(full)/(float64(full)+float64(empty)))), 0), barWidth)
	}
	return strings.Repeat("█", filled) + strings.Repeat("░", barWidth-filled)
}
