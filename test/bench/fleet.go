package main

import (
	"context"
	"errors"
	"net"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// startPair starts the two processes that the scale scenario measures.
func (r *rig) startPair(ctx context.Context) (ordinary, coordinator *cluster.Sidecar, err error) {
	if ordinary, err = r.startSidecar(ctx, r.bench.ourSubject(), r.nodes[0], "--coordinator=false"); err != nil {
		return nil, nil, err
	}
	if coordinator, err = r.startCoordinator(); err != nil {
		return nil, nil, err
	}
	return ordinary, coordinator, r.probe(ctx)
}

// withFleet calls use while the nodes after the first have sidecars inside this
// process, each with its own connection. As processes, so many would not fit.
func (r *rig) withFleet(ctx context.Context, use func(context.Context) error) error {
	r.bench.progress("starting %d more sidecars", len(r.nodes)-1)
	ctx, stop := context.WithCancel(ctx)
	g, ctx := errgroup.WithContext(ctx)
	for _, n := range r.nodes[1:] {
		g.Go(func() error { return sidecar.Run(ctx, r.fleetConfig(n)) })
	}
	err := r.awaitServing(ctx, len(r.nodes))
	if err == nil {
		err = use(ctx)
	}
	stop()
	return errors.Join(err, g.Wait())
}

// measureFleet starts every sidecar at once, and then gives each node a claim.
func (r *rig) measureFleet(ctx context.Context, c column) error {
	ordinary, coordinator, err := r.startPair(ctx)
	if err != nil {
		return err
	}
	before, err := usageOf(r.APIServer)
	if err != nil {
		return err
	}
	start := time.Now()
	err = r.withFleet(ctx, func(ctx context.Context) error {
		c.add("Until all sidecars serve, s", time.Since(start).Seconds())
		after, err := usageOf(r.APIServer)
		if err != nil {
			return err
		}
		c.add("CPU of the API server per sidecar that starts, s", after.since(before).cpuSeconds/float64(len(r.nodes)-1))
		return r.measureCrowd(ctx, atOnce(len(r.nodes), selected), ordinary, coordinator, c)
	})
	return errors.Join(err, r.undeploy(ctx))
}

func (r *rig) fleetConfig(n *node) sidecar.Config {
	c := sidecar.DefaultConfig()
	c.API = rest.CopyConfig(r.sidecarAPI)
	// client-go shares a connection between configurations, unless they dial for themselves.
	c.API.Dial = new(net.Dialer).DialContext
	c.Namespace, c.NodeName, c.CSIAddress = namespace, n.name, n.socket
	c.Coordinator, c.EnableResize = false, true
	c.EnableCapacity, c.CapacityOwnerRefLevel = true, -1
	return c
}
