package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const claimsPerPod = 2

// scale measures ours alone, each time at two sizes. A ratio above that of the
// sizes means that a cost grows faster than linearly.
func (b *bench) scale(ctx context.Context) error {
	// By default the PV controller revisits every volume each 15 s, which would fill this machine.
	options := cluster.Options{ControllerManagerArgs: []string{"--pvclaimbinder-sync-period=5m"}}
	return b.withRig(ctx, b.scaleNodes, options, func(r *rig) error {
		for _, step := range []func(context.Context) error{r.addOtherNodes, r.scaleWatchers, r.scaleVolumes, r.scalePods} {
			if err := step(ctx); err != nil {
				return err
			}
		}
		return nil
	})
}

func (r *rig) scaleVolumes(ctx context.Context) error {
	t := &table{title: fmt.Sprintf("scale: start-up with volumes on %d other nodes", otherNodes)}
	heading := func(volumes int) string { return fmt.Sprintf("%d volumes", volumes) }
	full := r.bench.scaleVolumes
	t.column(heading(full)) // The larger size leads, so that ratios read as growth.
	for _, volumes := range []int{full / 10, full} {
		if err := r.seed(ctx, volumes); err != nil {
			return err
		}
		if err := r.bench.repeat(func() error { return r.measureStart(ctx, t.column(heading(volumes))) }); err != nil {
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

// scalePods runs each burst once: its pods stay, so a second would not be the same work.
func (r *rig) scalePods(ctx context.Context) error {
	t := &table{title: fmt.Sprintf("scale: pods with %d claims each in one namespace, %d nodes, %d other volumes, one run",
		claimsPerPod, len(r.nodes), r.seeded)}
	heading := func(count int) string { return fmt.Sprintf("%d pods", count) }
	full := r.bench.scalePods
	t.column(heading(full))
	ordinary, coordinator, err := r.startPair(ctx)
	if err != nil {
		return err
	}
	return r.withFleet(ctx, func(ctx context.Context) error {
		// One pod first, so that neither burst pays for anybody's start.
		if _, err := r.timeClaims(ctx, pods(1, claimsPerPod)); err != nil {
			return err
		}
		for _, count := range []int{full / 4, full} {
			measure := func() error { return r.measurePods(ctx, count, ordinary, coordinator, t.column(heading(count))) }
			if err := r.profiled(ctx, ordinary, coordinator, measure); err != nil {
				return err
			}
		}
		return t.print(r.bench.out)
	})
}

func (r *rig) measurePods(ctx context.Context, count int, ordinary, coordinator *cluster.Sidecar, c column) error {
	r.bench.progress("%d pods", count)
	if _, err := r.drainWrites(ctx); err != nil {
		return err
	}
	costs, err := costOf(func() error {
		times, err := r.timeClaims(ctx, pods(count, claimsPerPod))
		if err == nil {
			c.add(rowBound, times.total().Seconds())
		}
		return err
	}, coordinator.Process, r.APIServer, r.Scheduler)
	if err != nil {
		return err
	}
	c.add("CPU of the coordinator, s", costs[coordinator.Process].cpuSeconds)
	c.add("CPU of the API server, s", costs[r.APIServer].cpuSeconds)
	c.add("CPU of the scheduler, s", costs[r.Scheduler].cpuSeconds)
	return errors.Join(addMemory(c, rowCoordinator, coordinator), addMemory(c, rowMemory, ordinary))
}

func addMemory(c column, row string, s *cluster.Sidecar) error {
	mib, err := anonymousMiB(s.Process)
	c.add(row, mib)
	return err
}
