package main

import (
	"context"
	"fmt"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// The scale scenarios measure ours alone, each at two sizes. A ratio above that
// of the sizes means that a cost grows faster than linearly.

// atScale calls use with a rig that also has the nodes of the seeded volumes.
func (b *bench) atScale(ctx context.Context, nodes int, use func(*rig, context.Context) error) error {
	// By default the PV controller revisits every volume each 15 s, which would fill this machine.
	options := cluster.Options{NoScheduler: true, ControllerManagerArgs: []string{"--pvclaimbinder-sync-period=1h"}}
	return b.withRig(ctx, nodes, options, func(r *rig) error {
		if err := r.addOtherNodes(ctx); err != nil {
			return err
		}
		return use(r, ctx)
	})
}

func (b *bench) scale(ctx context.Context) error {
	for _, part := range []func(context.Context) error{b.scaleUp, b.scaleOut, b.scaleBoth, b.scalePods} {
		if err := part(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) scaleUp(ctx context.Context) error { return b.atScale(ctx, 2, (*rig).scaleVolumes) }

func (b *bench) scaleOut(ctx context.Context) error {
	return b.atScale(ctx, b.scaleNodes, (*rig).scaleWatchers)
}

func (b *bench) scaleBoth(ctx context.Context) error {
	return b.atScale(ctx, b.scaleNodes, func(r *rig, ctx context.Context) error {
		what := fmt.Sprintf("one run of %d sidecars", len(r.nodes))
		return r.asVolumesGrow(ctx, what, func(c column) error { return r.measureFleet(ctx, c) })
	})
}

func (r *rig) scaleVolumes(ctx context.Context) error {
	return r.asVolumesGrow(ctx, "start-up", func(c column) error {
		return r.bench.repeat(func() error { return r.measureStart(ctx, c) })
	})
}

// asVolumesGrow measures with a tenth of the volumes, and then with all.
func (r *rig) asVolumesGrow(ctx context.Context, what string, measure func(column) error) error {
	t := &table{title: fmt.Sprintf("%s: %s with volumes on %d other nodes", r.bench.scenario, what, otherNodes)}
	heading := func(volumes int) string { return fmt.Sprintf("%d volumes", volumes) }
	full := r.bench.scaleVolumes
	t.column(heading(full)) // The larger size leads, so that ratios read as growth.
	for _, volumes := range []int{full / 10, full} {
		if err := r.seed(ctx, volumes); err != nil {
			return err
		}
		if err := measure(t.column(heading(volumes))); err != nil {
			return err
		}
	}
	return t.print(r.bench.out)
}

func (r *rig) measureStart(ctx context.Context, c column) error {
	ordinary, f, err := r.startOrdinary(ctx, r.bench.ourSubject(), "--coordinator=false")
	if err != nil {
		return err
	}
	addOrdinary(c, f, "")
	coordinator, err := r.startCoordinator()
	if err != nil {
		return err
	}
	if f, err = r.footprintOf(ctx, coordinator, func() error { return r.measureFirstRouting(ctx, c) }); err != nil {
		return err
	}
	addCoordinator(c, f, "")
	if err := r.saveHeaps(ctx, ordinary, coordinator); err != nil {
		return err
	}
	return r.undeploy(ctx)
}

// measureFirstRouting starts the clock at the election, before which a candidate waits at random.
func (r *rig) measureFirstRouting(ctx context.Context, c column) error {
	claim, err := r.createClaim(ctx, selectedClaim(r.newName("probe"), r.nodeFor(0)))
	if err != nil {
		return err
	}
	err = r.await(ctx, "the election", pollInterval/5, func(ctx context.Context) (bool, error) {
		holder, err := r.leaseHolder(ctx)
		return holder != "", err
	})
	if err != nil {
		return err
	}
	elected := time.Now()
	if _, err := r.awaitClaim(ctx, claim, "be routed", isRouted); err != nil {
		return err
	}
	c.add("Coordinator, from election to first routing, s", time.Since(elected).Seconds())
	return r.finishProbe(ctx, claim)
}
