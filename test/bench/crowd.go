package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const sharedClaim = "shared"

// sharedVolume is one that every pod of a crowd mounts, as with a model or a
// data set. Whatever follows claims to pods and back meets them all through it.
const sharedVolume = `
apiVersion: v1
kind: PersistentVolume
metadata: {name: ` + sharedClaim + `}
spec: {capacity: {storage: 1Gi}, accessModes: [ReadOnlyMany], nfs: {server: nfs.invalid, path: /}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ` + sharedClaim + `}
spec: {storageClassName: "", volumeName: ` + sharedClaim + `, accessModes: [ReadOnlyMany], resources: {requests: {storage: 1Gi}}}
`

// A crowd is a kind of burst in one namespace that could cost the coordinator quadratic time.
type crowd struct {
	what string
	work func(count int) workload
}

var crowds = []crowd{
	{"pods with two late-binding claims and a shared one", func(count int) workload { return pods(count, 2, late, sharedClaim) }},
	{"pods with two Immediate claims and a shared one", func(count int) workload { return pods(count, 2, immediate, sharedClaim) }},
	{"Immediate claims in one group", func(count int) workload { return atOnce(count, grouped) }},
}

// scalePods gives each crowd a cluster of its own, without seeded volumes: the
// scheduler and the PV controller both look at every PV for each new claim.
func (b *bench) scalePods(ctx context.Context) error {
	// At this rate the scheduler's writes fall far behind, even on a machine that is slow to create pods.
	options := cluster.Options{SchedulerArgs: []string{"--kube-api-qps=20", "--kube-api-burst=100"}}
	for _, kind := range crowds {
		if err := b.withRig(ctx, b.scaleNodes, options, func(r *rig) error { return r.runCrowd(ctx, kind) }); err != nil {
			return err
		}
	}
	return nil
}

// runCrowd runs each size once: its pods stay, so a second would not be the same work.
func (r *rig) runCrowd(ctx context.Context, kind crowd) error {
	t := &table{title: fmt.Sprintf("%s: %s, %d nodes, one run", r.bench.scenario, kind.what, len(r.nodes))}
	full := r.bench.crowdSize
	t.column(fmt.Sprint(full)) // The larger size leads, so that ratios read as growth.
	if err := r.Apply(ctx, sharedVolume); err != nil {
		return err
	}
	ordinary, coordinator, err := r.startPair(ctx)
	if err != nil {
		return err
	}
	return r.withFleet(ctx, func(ctx context.Context) error {
		// One first, so that neither burst pays for anybody's start.
		if _, err := r.timeClaims(ctx, kind.work(1)); err != nil {
			return err
		}
		for _, count := range []int{full / 4, full} {
			r.bench.progress("%d %s", count, kind.what)
			measure := func() error {
				return r.measureCrowd(ctx, kind.work(count), ordinary, coordinator, t.column(fmt.Sprint(count)))
			}
			if err := r.profiled(ctx, ordinary, coordinator, measure); err != nil {
				return err
			}
		}
		return t.print(r.bench.out)
	})
}

func (r *rig) measureCrowd(ctx context.Context, work workload, ordinary, coordinator *cluster.Sidecar, c column) error {
	if _, err := r.drainWrites(ctx); err != nil {
		return err
	}
	costs, err := costOf(func() error {
		times, err := r.timeClaims(ctx, work)
		if err == nil {
			c.add(rowBound, times.total().Seconds())
		}
		return err
	}, append(r.controllers(), coordinator.Process, r.APIServer)...)
	if err != nil {
		return err
	}
	c.add("CPU of the coordinator, s", costs.cpuSeconds(coordinator.Process))
	c.add("CPU of the API server, s", costs.cpuSeconds(r.APIServer))
	c.add("CPU of Kubernetes' controllers, s", costs.cpuSeconds(r.controllers()...))
	released, err := coordinator.Metric(ctx, "csi_node_provisioner_rescues_total", nil)
	c.add("Claims released so far", released)
	return errors.Join(err, addMemory(c, rowCoordinator, coordinator), addMemory(c, rowMemory, ordinary))
}

func addMemory(c column, row string, s *cluster.Sidecar) error {
	mib, err := anonymousMiB(s.Process)
	c.add(row, mib)
	return err
}
