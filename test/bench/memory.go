package main

import (
	"context"
	"fmt"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// Memory is anonymous memory throughout.
const (
	rowMemory          = "Ordinary sidecar, memory, MiB"
	rowPeak            = "Ordinary sidecar, peak memory, MiB"
	rowStartBytes      = "Ordinary sidecar, received at start-up, KiB"
	rowCoordinator     = "Coordinator, memory, MiB"
	rowCoordinatorPeak = "Coordinator, peak memory in the first list, MiB"
	rowGrowth          = "Ordinary sidecar, memory over its own with no volumes"

	withNone = " (no volumes)"
)

// memory shares one cluster between the subjects and the runs, since none of them changes it.
func (b *bench) memory(ctx context.Context) error {
	t := &table{
		title:   fmt.Sprintf("memory: %d volumes on %d other nodes", b.volumes, otherNodes),
		targets: map[string]float64{rowMemory: 0.15, rowStartBytes: 0.02, rowCoordinator: 0.5, rowCoordinatorPeak: 0.5},
		limits:  map[string]float64{rowGrowth: 1.1},
		against: map[string]string{rowCoordinator: rowMemory, rowCoordinatorPeak: rowMemory},
	}
	err := b.withRig(ctx, 3, cluster.Options{NoScheduler: true}, func(r *rig) error {
		if err := r.addOtherNodes(ctx); err != nil {
			return err
		}
		if err := b.compare(t, func(s subject, c column) error { return r.measureMemory(ctx, s, c, withNone) }); err != nil {
			return err
		}
		if err := r.seed(ctx, b.volumes); err != nil {
			return err
		}
		return b.compare(t, func(s subject, c column) error { return r.measureMemory(ctx, s, c, "") })
	})
	if err != nil {
		return err
	}
	for _, c := range t.columns {
		c.add(rowGrowth, c.median(rowMemory)/c.median(rowMemory+withNone))
	}
	return t.print(b.out)
}

func (r *rig) measureMemory(ctx context.Context, s subject, c column, suffix string) (err error) {
	var coordinator *cluster.Sidecar
	if s.ours {
		if coordinator, err = r.electAlone(ctx, s, c, suffix); err != nil {
			return err
		}
		_, f, err := r.startOrdinary(ctx, s) // The second sidecar stands by.
		if err != nil {
			return err
		}
		c.add("Standby, memory, MiB"+suffix, f.steadyMiB)
	}
	ordinary, f, err := r.startOrdinary(ctx, s)
	if err != nil {
		return err
	}
	addOrdinary(c, f, suffix)
	if err := r.saveHeaps(ctx, ordinary, coordinator); err != nil {
		return err
	}
	return r.undeploy(ctx)
}

// electAlone measures a sidecar that becomes the coordinator for want of a rival.
func (r *rig) electAlone(ctx context.Context, s subject, c column, suffix string) (*cluster.Sidecar, error) {
	coordinator, err := r.startSidecar(ctx, s, r.nodes[0])
	if err != nil {
		return nil, err
	}
	f, err := r.footprintOf(ctx, coordinator, func() error { return r.probe(ctx) })
	addCoordinator(c, f, suffix)
	return coordinator, err
}

func addOrdinary(c column, f footprint, suffix string) {
	c.add(rowMemory+suffix, f.steadyMiB)
	c.add(rowPeak+suffix, f.peakMiB)
	c.add(rowStartBytes+suffix, f.receivedKiB)
}

func addCoordinator(c column, f footprint, suffix string) {
	c.add(rowCoordinator+suffix, f.steadyMiB)
	c.add(rowCoordinatorPeak+suffix, f.peakMiB)
	c.add("Coordinator, received at start-up, KiB"+suffix, f.receivedKiB)
	c.add("Coordinator, CPU at start-up, s"+suffix, f.cpuSeconds)
}
