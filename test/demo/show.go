package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"

	"k8s.io/apimachinery/pkg/api/resource"
)

const indent = "    "

func showNodes(now state) {
	rows := [][]string{{"NODE", "DISK", "READY LABEL", "PUBLISHED FREE", "VOLUMES ON DISK"}}
	for _, n := range now.nodes {
		disk, volumes := "-", "-"
		if n.disk > 0 {
			disk, volumes = size(n.disk), strconv.Itoa(len(n.volumes))
		}
		rows = append(rows, []string{n.name, disk, readyCell(n), freeCell(n), volumes})
	}
	table(rows)
}

// showChoice sets what the scheduler could see beside the node that it chose.
func showChoice(w workload, before, after state) {
	placed, _ := after.locate(w) // The caller has waited for it.
	rows := [][]string{{"NODE", "READY LABEL", "PUBLISHED FREE", "OUTCOME"}}
	for _, n := range before.nodes {
		rows = append(rows, []string{n.name, readyCell(n), freeCell(n), outcome(n, w, placed)})
	}
	table(rows)
}

func outcome(n nodeState, w workload, placed placement) string {
	switch {
	case n.name == placed.node:
		return "CHOSEN: holds " + placed.volume.ID
	case !n.ready:
		return "no driver answers"
	case n.offered() < w.bytes:
		return "too little room"
	default:
		return "would also fit"
	}
}

func showEvents(w workload, now state) {
	rows := [][]string{{"EVENT", "MESSAGE"}}
	for _, event := range now.eventsOf(w) {
		rows = append(rows, []string{event.Reason, shorten(event.Message)})
	}
	table(rows)
}

func showVolumes(now state) {
	rows := [][]string{{"POD", "NODE", "SIZE", "DIRECTORY"}}
	for _, w := range workloads {
		if placed, err := now.locate(w); err == nil {
			rows = append(rows, []string{w.name, placed.node, size(placed.volume.Bytes), placed.volume.Path})
		}
	}
	table(rows)
}

func (d *demo) showSidecarLogs() {
	for _, n := range nodes {
		if sidecar, ok := d.sidecars[n.name]; ok {
			fmt.Fprintf(os.Stderr, "\nThe end of the sidecar's log on node %s:\n%s\n", n.name, sidecar.LogTail(15))
		}
	}
}

func readyCell(n nodeState) string {
	if n.ready {
		return "true"
	}
	return "-"
}

func freeCell(n nodeState) string {
	if n.free == nil {
		return "-"
	}
	return size(n.offered())
}

func size(bytes int64) string { return resource.NewQuantity(bytes, resource.BinarySI).String() }

func shorten(message string) string {
	const width = 80
	if runes := []rune(message); len(runes) > width {
		return string(runes[:width-3]) + "..."
	}
	return message
}

func heading(format string, args ...any) { fmt.Printf("\n==> "+format+"\n", args...) }

func say(format string, args ...any) { fmt.Printf(indent+format+"\n", args...) }

func table(rows [][]string) {
	fmt.Println()
	columns := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(columns, indent+strings.Join(row, "\t"))
	}
	_ = columns.Flush()
}
