package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// A table collects figures over runs, and prints their medians. Each further column
// is followed by the ratio of the first to it. The targets are for the second.
type table struct {
	title string
	// targets holds the highest ratio that a row may have, and limits its highest figure.
	targets, limits map[string]float64
	// against names the row that another column shows for a row that it lacks.
	against map[string]string

	rows, headings []string
	columns        map[string]column
}

// A column holds one subject's figures.
type column struct {
	table   *table
	figures map[string][]float64
}

// column returns the column with this heading, adding it on first use.
func (t *table) column(heading string) column {
	if t.columns == nil {
		t.columns = map[string]column{}
	}
	if !slices.Contains(t.headings, heading) {
		t.headings = append(t.headings, heading)
		t.columns[heading] = column{table: t, figures: map[string][]float64{}}
	}
	return t.columns[heading]
}

func (c column) add(row string, figure float64) {
	if !slices.Contains(c.table.rows, row) {
		c.table.rows = append(c.table.rows, row)
	}
	c.figures[row] = append(c.figures[row], figure)
}

// median is NaN for a row that the column lacks.
func (c column) median(row string) float64 { return quantile(c.figures[row], 0.5) }

func (t *table) print(out io.Writer) error {
	lines := []string{"\n" + t.title, "\t" + t.headings[0]}
	for _, heading := range t.headings[1:] {
		lines[1] += "\t" + heading + "\tratio"
	}
	if len(t.targets)+len(t.limits) > 0 {
		lines[1] += "\ttarget"
	}
	for _, row := range t.rows {
		lines = append(lines, strings.Join(t.cells(row), "\t"))
	}
	w := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	if _, err := fmt.Fprint(w, strings.Join(lines, "\n"), "\n\n"); err != nil {
		return err
	}
	return w.Flush()
}

func (t *table) cells(row string) []string {
	figure, ratio := t.columns[t.headings[0]].median(row), math.NaN()
	cells := []string{row, format(figure)}
	for i, heading := range t.headings[1:] {
		other := t.columns[heading].median(row)
		if math.IsNaN(other) {
			other = t.columns[heading].median(t.against[row])
		}
		if i == 0 {
			ratio = figure / other
		}
		cells = append(cells, format(other), format(figure/other))
	}
	if target, ok := t.targets[row]; ok {
		return append(cells, verdict(ratio, target, "x"))
	}
	if limit, ok := t.limits[row]; ok {
		return append(cells, verdict(figure, limit, ""))
	}
	return append(cells, "")
}

func verdict(figure, most float64, unit string) string {
	text := fmt.Sprintf("at most %g%s", most, unit)
	switch {
	case figure <= most:
		return text + ": met"
	case figure > most:
		return text + ": MISSED"
	default: // There is nothing to compare with.
		return text
	}
}

// format keeps three significant digits, and never uses an exponent.
func format(figure float64) string {
	switch {
	case math.IsNaN(figure), math.IsInf(figure, 0):
		return "-"
	case figure == 0:
		return "0"
	}
	decimals := 2 - int(math.Floor(math.Log10(math.Abs(figure))))
	return strconv.FormatFloat(figure, 'f', max(decimals, 0), 64)
}

// quantile interpolates between the nearest values. It is NaN if there are none.
func quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	position := q * float64(len(sorted)-1)
	below, above := sorted[int(position)], sorted[int(math.Ceil(position))]
	return below + (above-below)*(position-math.Floor(position))
}
