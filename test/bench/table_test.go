package main

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestTableJudgesMediansAgainstTargets(t *testing.T) {
	report := &table{
		title:   "title",
		targets: map[string]float64{"time": 0.5, "floor": 0.1, "alone": 1},
		against: map[string]string{"floor": "time"},
	}
	ours, peer := report.column("ours"), report.column("peer")
	for _, seconds := range []float64{90, 4, 3} {
		ours.add("time", seconds)
	}
	peer.add("time", 8)
	peer.add("time", 12)
	ours.add("floor", 2)
	ours.add("alone", 12345)

	var out strings.Builder
	if err := report.print(&out); err != nil {
		t.Fatal(err)
	}
	want := `
title
        ours    peer   ratio   target
time    4.00    10.0   0.400   at most 0.5x: met
floor   2.00    10.0   0.200   at most 0.1x: MISSED
alone   12345   -      -       at most 1x

`
	if diff := cmp.Diff(want, out.String()); diff != "" {
		t.Error(diff)
	}
}
