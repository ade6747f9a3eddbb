package main

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	rowUpdate = "API server CPU per claim update, µs"
	// backgroundTime is how long the API server's work without updates is sampled.
	backgroundTime = 3 * time.Second
)

// scaleWatchers finds what a sidecar's label watch adds to each change of a claim
// that it does not select. It needs few volumes: with many, one garbage
// collection in the API server would outweigh the answer.
func (r *rig) scaleWatchers(ctx context.Context) error {
	t := &table{title: fmt.Sprintf("%s: %d claim updates under label watches", r.bench.scenario, r.bench.scaleUpdates)}
	many, few := t.column(fmt.Sprintf("%d sidecars", len(r.nodes))), t.column("1 sidecar")
	if err := r.seed(ctx, clients); err != nil {
		return err
	}
	if _, _, err := r.startPair(ctx); err != nil {
		return err
	}
	if err := r.measureUpdates(ctx, few); err != nil {
		return err
	}
	if err := r.withFleet(ctx, func(ctx context.Context) error { return r.measureUpdates(ctx, many) }); err != nil {
		return err
	}
	many.add("Per event and added watcher, µs", (many.median(rowUpdate)-few.median(rowUpdate))/float64(len(r.nodes)-1))
	if err := t.print(r.bench.out); err != nil {
		return err
	}
	return r.undeploy(ctx)
}

// measureUpdates leaves out what heartbeats and the like cost in the same time.
func (r *rig) measureUpdates(ctx context.Context, c column) error {
	if _, err := r.drainWrites(ctx); err != nil {
		return err
	}
	return r.bench.repeat(func() error {
		idle, err := costOf(func() error { return pause(ctx, backgroundTime) }, r.APIServer)
		if err != nil {
			return err
		}
		background := idle[r.APIServer].cpuSeconds / backgroundTime.Seconds()
		each, start := r.bench.scaleUpdates/clients, time.Now()
		busy, err := costOf(func() error { return r.updateClaims(ctx, each) }, r.APIServer)
		seconds := busy[r.APIServer].cpuSeconds - background*time.Since(start).Seconds()
		c.add("API server CPU without updates, ms per second", background*1e3)
		c.add(rowUpdate, seconds*1e6/float64(each*clients))
		return err
	})
}

// updateClaims gives each client a claim of its own, so that no update conflicts.
func (r *rig) updateClaims(ctx context.Context, each int) error {
	return inParallel(ctx, clients, func(ctx context.Context, i int) (err error) {
		for done := 0; done < each && err == nil; done++ {
			patch := fmt.Appendf(nil, `{"metadata":{"annotations":{"touched":"%d"}}}`, time.Now().UnixNano())
			_, err = r.claims(seedNamespace).Patch(ctx, seededClaim(i), types.MergePatchType, patch, metav1.PatchOptions{})
		}
		return err
	})
}
