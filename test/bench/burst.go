package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const (
	rowBound  = "Time until all are Bound, s"
	rowFloor  = "The floor: a client that only creates the PVs, s"
	rowBytes  = "Received per node (median), KiB"
	rowCPU    = "CPU per node (median), s"
	rowWrites = "API writes per claim"
	rowAPICPU = "CPU meanwhile of the API server, s"
	// rowAPITotal keeps a sidecar from looking better for putting its writes off.
	rowAPITotal = "CPU of the API server until the last write, s"

	rowCoordinatorBytes = "Received by the coordinator's node, KiB"
	rowCoordinatorCPU   = "CPU of the coordinator's node, s"
)

// A burst is one way to ask for many volumes at once.
type burst struct {
	what      string
	work      workload
	args      []string
	scheduler bool
	targets   map[string]float64
	// thorough adds the floor and the delete rate, which double a run's length.
	thorough bool
}

func (b *bench) selectedBurst(ctx context.Context) error {
	return b.burst(ctx, burst{
		what: "selected claims", work: atOnce(b.claims, selected), args: raisedLimits, thorough: true,
		targets: map[string]float64{rowBound: 0.55, rowAPICPU: 0.7, rowBytes: 0.088, rowCPU: 0.275, rowWrites: 1},
	})
}

func (b *bench) defaultsBurst(ctx context.Context) error {
	return b.burst(ctx, burst{what: "selected claims", work: atOnce(b.claims, selected)})
}

func (b *bench) podBurst(ctx context.Context) error {
	return b.burst(ctx, burst{what: "pods with a claim each", work: pods(b.claims, 1, late), args: raisedLimits, scheduler: true})
}

func (b *bench) immediateBurst(ctx context.Context) error {
	return b.burst(ctx, burst{what: "Immediate claims", work: atOnce(b.claims, immediate), args: raisedLimits})
}

func (b *bench) burst(ctx context.Context, kind burst) error {
	t := &table{
		title:   fmt.Sprintf("%s: %d %s over %d nodes, flags %v", b.scenario, b.claims, kind.what, b.nodes, kind.args),
		targets: kind.targets,
		against: map[string]string{rowFloor: rowBound, rowCoordinatorBytes: rowBytes, rowCoordinatorCPU: rowCPU},
	}
	err := b.compare(t, func(s subject, c column) error {
		return b.withRig(ctx, b.nodes, cluster.Options{NoScheduler: !kind.scheduler}, func(r *rig) error {
			return r.runBurst(ctx, kind, s, c)
		})
	})
	if err == nil && kind.thorough {
		b.progress("the floor")
		err = b.repeat(func() error { return b.measureFloor(ctx, t.column(b.ourSubject().name)) })
	}
	if err != nil {
		return err
	}
	return t.print(b.out)
}

func (r *rig) runBurst(ctx context.Context, kind burst, s subject, c column) error {
	d, err := r.deploy(ctx, s, kind.args...)
	if err != nil {
		return err
	}
	if _, err := r.drainWrites(ctx); err != nil { // These were the start-up's.
		return err
	}
	err = r.profiled(ctx, d.ordinary, d.coordinator, func() error { return r.measureBurst(ctx, kind.work, d, c) })
	if err != nil {
		return err
	}
	if held := r.volumesOnNodes(); held != r.bench.claims {
		r.bench.progress("WARNING: the drivers hold %d volumes for %d claims", held, r.bench.claims)
	}
	if kind.thorough {
		return r.measureDeletes(ctx, c)
	}
	return nil
}

func (r *rig) measureBurst(ctx context.Context, work workload, d deployment, c column) error {
	var writes []write
	costs, err := costOf(func() error {
		if err := r.timeBurst(ctx, work, d, c); err != nil {
			return err
		}
		var err error
		writes, err = r.drainWrites(ctx)
		return err
	}, append(slices.Clone(d.all), r.APIServer)...)
	if err != nil {
		return err
	}
	c.add(rowAPITotal, costs.cpuSeconds(r.APIServer))
	addNodeCosts(c, d, costs)
	addWrites(c, writes, r.bench.claims)
	return nil
}

// timeBurst also says who had the CPU meanwhile, since that is what they all wait for.
func (r *rig) timeBurst(ctx context.Context, work workload, d deployment, c column) error {
	costs, err := costOf(func() error {
		times, err := r.timeClaims(ctx, work)
		if err == nil {
			c.add(rowBound, times.total().Seconds())
		}
		return err
	}, slices.Concat(d.all, r.controllers(), []*cluster.Process{r.APIServer, r.Etcd})...)
	if err != nil {
		return err
	}
	c.add(rowAPICPU, costs.cpuSeconds(r.APIServer))
	c.add("  of etcd", costs.cpuSeconds(r.Etcd))
	c.add("  of Kubernetes' controllers", costs.cpuSeconds(r.controllers()...))
	c.add("  of all sidecars", costs.cpuSeconds(d.all...))
	return nil
}

func addNodeCosts(c column, d deployment, costs usages) {
	var received, cpu []float64
	for _, p := range d.all {
		received, cpu = append(received, costs[p].receivedKiB), append(cpu, costs[p].cpuSeconds)
	}
	c.add(rowBytes, quantile(received, 0.5))
	c.add(rowCPU, quantile(cpu, 0.5))
	if d.coordinator != nil {
		c.add(rowCoordinatorBytes, costs[d.coordinator.Process].receivedKiB)
		c.add(rowCoordinatorCPU, costs[d.coordinator.Process].cpuSeconds)
	}
}

func addWrites(c column, writes []write, claims int) {
	byResource, refused := map[string]int{}, 0
	for _, w := range writes {
		byResource[w.resource()]++
		if w.refused() {
			refused++
		}
	}
	c.add(rowWrites, float64(len(writes))/float64(claims))
	for _, resource := range writtenResources {
		c.add("  "+resource, float64(byResource[resource])/float64(claims))
	}
	c.add("  of all these, refused", float64(refused)/float64(claims))
}

// measureDeletes deletes all claims, and times that until the last PV has gone.
func (r *rig) measureDeletes(ctx context.Context, c column) error {
	all, err := r.claims(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	start := time.Now()
	err = inParallel(ctx, len(all.Items), func(ctx context.Context, i int) error {
		return r.claims(namespace).Delete(ctx, all.Items[i].Name, metav1.DeleteOptions{})
	})
	if err != nil {
		return err
	}
	err = r.await(ctx, "all PVs to go", 2*pollInterval, func(ctx context.Context) (bool, error) {
		left, err := r.api.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{Limit: 1})
		return err == nil && len(left.Items) == 0, err
	})
	c.add("Deletes per second (more is better)", float64(len(all.Items))/time.Since(start).Seconds())
	if held := r.volumesOnNodes(); err == nil && held > 0 {
		r.bench.progress("WARNING: the drivers hold %d volumes after the last PV went", held)
	}
	return err
}

func (b *bench) measureFloor(ctx context.Context, c column) error {
	return b.withRig(ctx, b.nodes, cluster.Options{NoScheduler: true}, func(r *rig) error {
		// As with a sidecar, one claim proves that the controllers have started.
		if _, err := r.timeClaims(ctx, selfServed(1)); err != nil {
			return err
		}
		times, err := r.timeClaims(ctx, selfServed(b.claims))
		if err == nil {
			c.add(rowFloor, times.total().Seconds())
		}
		return err
	})
}
