package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
)

var scenarios = map[string]func(*bench, context.Context) error{
	"memory":          (*bench).memory,
	"burst":           (*bench).selectedBurst,
	"defaults":        (*bench).defaultsBurst,
	"pods":            (*bench).podBurst,
	"immediate-burst": (*bench).immediateBurst,
	"latency":         (*bench).latency,
	"scale":           (*bench).scale,
	"scale-volumes":   (*bench).scaleUp,
	"scale-nodes":     (*bench).scaleOut,
	"scale-both":      (*bench).scaleBoth,
	"failover":        (*bench).failover,
	"scale-pods":      (*bench).scalePods,
}

// raisedLimits take the clients' rate limits out of a comparison.
var raisedLimits = []string{"--kube-api-qps=200", "--kube-api-burst=400"}

// A bench runs scenarios, one at a time.
type bench struct {
	options
	out      io.Writer
	scenario string
}

// A subject is a sidecar binary under test.
type subject struct {
	name, binary string
	// ours says that it takes our flags and needs a coordinator.
	ours bool
}

func (b *bench) ourSubject() subject { return subject{name: "ours", binary: b.sidecar, ours: true} }

func (b *bench) subjects() []subject {
	subjects := []subject{b.ourSubject(), {name: "peer", binary: b.peer}, {name: "previous", binary: b.previous, ours: true}}
	return slices.DeleteFunc(subjects, func(s subject) bool { return s.binary == "" })
}

// compare measures each subject once per run. They take turns, and turns at going
// first, so that a machine whose speed drifts favours neither.
func (b *bench) compare(t *table, measure func(subject, column) error) error {
	subjects := b.subjects()
	for run := 1; run <= b.runs; run++ {
		for _, s := range subjects {
			b.progress("%s, run %d of %d", s.name, run, b.runs)
			if err := measure(s, t.column(s.name)); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
		}
		slices.Reverse(subjects)
	}
	return nil
}

// repeat measures once per run.
func (b *bench) repeat(measure func() error) error {
	for range b.runs {
		if err := measure(); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) progress(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "%s: %s\n", b.scenario, fmt.Sprintf(format, args...))
}
