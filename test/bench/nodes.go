package main

import (
	"context"
	"fmt"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// poolBytes is more than any scenario fills.
const poolBytes = 1 << 44

// A node has a driver, which runs inside this process.
type node struct {
	name, socket string
	driver       *driver.Driver
}

func (r *rig) addNodes(ctx context.Context, count int) error {
	r.nodes = make([]*node, count)
	return inParallel(ctx, count, func(ctx context.Context, i int) (err error) {
		name := fmt.Sprintf("node-%03d", i)
		if err := r.registerNode(ctx, name); err != nil {
			return err
		}
		r.nodes[i], err = r.startDriver(name)
		return err
	})
}

func (r *rig) registerNode(ctx context.Context, name string, taints ...corev1.Taint) error {
	if err := r.AddNode(ctx, name, nil, taints...); err != nil {
		return err
	}
	return r.Register(ctx, name, driverName, name, map[string]string{topologyKey: name})
}

func (r *rig) startDriver(name string) (*node, error) {
	socket, err := r.NewSocket()
	if err != nil {
		return nil, err
	}
	d, err := driver.New(driver.Config{
		Name:      driverName,
		NodeID:    name,
		Topology:  map[string]string{topologyKey: name},
		Dir:       filepath.Join(filepath.Dir(socket), "data"),
		Pools:     map[string]int64{driver.DefaultPool: poolBytes},
		NoSync:    true,
		NoCallLog: true,
	})
	if err != nil {
		return nil, err
	}
	return &node{name: name, socket: socket, driver: d}, d.Serve(socket)
}

// nodeFor deals claims out to the nodes in turn.
func (r *rig) nodeFor(i int) string { return r.nodes[i%len(r.nodes)].name }

// volumesOnNodes counts what the drivers hold.
func (r *rig) volumesOnNodes() (count int) {
	for _, n := range r.nodes {
		count += len(n.driver.Volumes())
	}
	return count
}
