package main

import (
	"context"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A footprint is what a process's start has cost, once it is idle.
type footprint struct {
	usage
	steadyMiB, peakMiB float64
}

// footprintOf follows a process that has just started, until started returns and it is idle.
func (r *rig) footprintOf(ctx context.Context, s *cluster.Sidecar, started func() error) (f footprint, err error) {
	stopSampling := watchPeak(s.Process)
	if err = started(); err == nil {
		err = r.awaitIdle(ctx, s.Process)
	}
	if f.peakMiB = stopSampling(); err != nil {
		return f, err
	}
	if f.steadyMiB, err = anonymousMiB(s.Process); err != nil {
		return f, err
	}
	f.usage, err = usageOf(s.Process)
	return f, err
}

// startOrdinary starts a sidecar on the first node that has none, and measures its start.
func (r *rig) startOrdinary(ctx context.Context, s subject, args ...string) (*cluster.Sidecar, footprint, error) {
	earlier := len(r.running)
	sidecar, err := r.startSidecar(ctx, s, r.nodes[earlier], args...)
	if err != nil {
		return nil, footprint{}, err
	}
	f, err := r.footprintOf(ctx, sidecar, func() error { return r.awaitServing(ctx, earlier+1) })
	return sidecar, f, err
}
