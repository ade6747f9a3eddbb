package main

import (
	"context"
	"fmt"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const (
	latencyNodes = 3
	// sampleGap leaves the cluster idle between claims. The peer's random waits
	// for Immediate claims overlap, which costs it nothing and saves minutes.
	sampleGap = 200 * time.Millisecond
)

func latencyRow(kind string, percentile int) string {
	return fmt.Sprintf("%s claim, create to Bound, p%d, ms", kind, percentile)
}

func (b *bench) latency(ctx context.Context) error {
	t := &table{
		title:   fmt.Sprintf("latency: %d claims of each kind on %d idle nodes, flags %v", b.samples, latencyNodes, raisedLimits),
		targets: map[string]float64{latencyRow("Selected", 50): 1.2, latencyRow("Immediate", 50): 0.1},
	}
	err := b.compare(t, func(s subject, c column) error {
		return b.withRig(ctx, latencyNodes, cluster.Options{NoScheduler: true}, func(r *rig) error {
			if _, err := r.deploy(ctx, s, raisedLimits...); err != nil {
				return err
			}
			if err := r.measureLatency(ctx, "Selected", selected, c); err != nil {
				return err
			}
			return r.measureLatency(ctx, "Immediate", immediate, c)
		})
	})
	if err != nil {
		return err
	}
	return t.print(b.out)
}

func (r *rig) measureLatency(ctx context.Context, name string, kind claimKind, c column) error {
	times, err := r.timeClaims(ctx, spaced(r.bench.samples, sampleGap, kind))
	if err != nil {
		return err
	}
	for _, percentile := range []int{50, 99} {
		c.add(latencyRow(name, percentile), quantile(times.milliseconds(), float64(percentile)/100))
	}
	return nil
}
