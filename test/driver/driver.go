// Package driver is a real node-local CSI driver for tests and the demo. It
// keeps volumes in directories, survives kill -9 at any point, and misbehaves
// on request.
//
// Run it in-process to inject faults and read the requests that it received,
// or as the testdriver command to kill it or put it under a kubelet.
package driver

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
)

// Driver serves the Identity, Controller and Node services of one node. Its
// methods are safe for concurrent use, whether or not it is serving.
type Driver struct {
	config Config
	store  *store
	faults faultList
	calls  callLog
	busy   sync.Map // The names that a call is working on.

	mu   sync.Mutex
	stop func() // Nil unless serving.
}

// New returns a driver with whatever config.Dir already holds. It starts nothing.
func New(config Config) (*Driver, error) {
	if config.Name == "" || config.NodeID == "" || config.Dir == "" {
		return nil, errors.New("a driver needs a name, a node ID and a directory")
	}
	config, err := config.WithProfile()
	if err != nil {
		return nil, err
	}
	store, err := openStore(config)
	if err != nil {
		return nil, err
	}
	return &Driver{config: config, store: store}, nil
}

// Serve reloads the state from disk and answers on a unix socket, in the
// background, until Stop. Pools, faults and recorded calls outlive a restart.
func (d *Driver) Serve(socket string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stop != nil {
		return errors.New("the driver is already serving")
	}
	if err := d.store.load(); err != nil {
		return err
	}
	listener, err := Listen(socket)
	if err != nil {
		return err
	}

	stopping := make(chan struct{})
	server := grpc.NewServer(grpc.UnaryInterceptor(d.interceptor(stopping)), grpc.WaitForHandlers(true))
	csi.RegisterIdentityServer(server, &identityServer{config: d.config})
	csi.RegisterControllerServer(server, &controllerServer{config: d.config, store: d.store})
	csi.RegisterNodeServer(server, newNodeServer(d.config, d.store))

	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // Clients see a failure as a lost driver.
	d.stop = func() {
		close(stopping)
		server.Stop()
		serving.Wait()
	}
	return nil
}

// Stop drops all connections, abandons held calls and removes the socket. It
// returns once no call is running, and does nothing if the driver is stopped.
func (d *Driver) Stop() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stop != nil {
		d.stop()
		d.stop = nil
	}
}

// Listen opens a unix socket, replacing one that a killed process left behind.
func Listen(socket string) (net.Listener, error) {
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("remove stale socket: %w", err)
	}
	return net.Listen("unix", socket)
}

// Volumes returns the node's volumes, ordered by name.
func (d *Driver) Volumes() []Volume { return d.store.list(volumes) }

// Snapshots returns the node's snapshots, ordered by name.
func (d *Driver) Snapshots() []Snapshot { return d.store.list(snapshots) }

// SetPool adds or resizes a pool. Volumes that no longer fit stay.
func (d *Driver) SetPool(name string, bytes int64) { d.store.setPool(name, bytes) }

// AddVolume makes a volume behind the sidecar's back. It needs a Name and
// Bytes; ID and Pool are optional.
func (d *Driver) AddVolume(volume Volume) (Volume, error) { return d.store.createVolume(volume) }

// AddSnapshot takes a snapshot behind the sidecar's back.
func (d *Driver) AddSnapshot(name, volumeID string) (Snapshot, error) {
	return d.store.createSnapshot(name, volumeID)
}

// DropVolume deletes a volume behind the sidecar's back.
func (d *Driver) DropVolume(id string) error { return d.store.remove(volumes, id) }
