package main

import (
	"context"
	"slices"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const rowFailover = "A new claim after the coordinator is killed, until Bound, s"

func (b *bench) failover(ctx context.Context) error {
	return b.atScale(ctx, 2, func(r *rig, ctx context.Context) error {
		return r.asVolumesGrow(ctx, "a killed coordinator", func(c column) error {
			c.table.limits = map[string]float64{rowFailover: 3}
			return b.repeat(func() error { return r.measureFailover(ctx, c) })
		})
	})
}

func (r *rig) measureFailover(ctx context.Context, c column) error {
	if _, _, err := r.startOrdinary(ctx, r.bench.ourSubject(), "--coordinator=false"); err != nil {
		return err
	}
	leader, err := r.startCoordinator()
	if err != nil {
		return err
	}
	if err := r.probe(ctx); err != nil {
		return err
	}
	standby, err := r.startCoordinator()
	if err != nil {
		return err
	}
	err = r.await(ctx, "a standby", pollInterval, func(ctx context.Context) (bool, error) {
		holder, err := r.holderOf(ctx, "standby")
		return holder != "", err
	})
	if err != nil {
		return err
	}
	if err := r.awaitIdle(ctx, standby.Process); err != nil { // By then its caches are full.
		return err
	}

	r.running = slices.DeleteFunc(r.running, func(s *cluster.Sidecar) bool { return s == leader })
	leader.Kill()
	killed := time.Now()
	claim, err := r.createClaim(ctx, selectedClaim(r.newName("probe"), r.nodeFor(0)))
	if err != nil {
		return err
	}
	if _, err := r.awaitClaim(ctx, claim, "be Bound", isBound); err != nil {
		return err
	}
	c.add(rowFailover, time.Since(killed).Seconds())
	if err := r.finishProbe(ctx, claim); err != nil {
		return err
	}
	return r.undeploy(ctx)
}
