package cluster

import (
	"context"
	"net"
	"path/filepath"
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// Driver is the test driver running as a process.
type Driver struct {
	*Process
	Socket string
	Config driver.Config
}

// StartDriver builds and starts the test driver, and returns once it listens
// on a new socket. config.Dir defaults to a directory beside that socket; args
// are further flags, such as --lose-replies. It does not call Register.
func (c *Cluster) StartDriver(ctx context.Context, config driver.Config, args ...string) (*Driver, error) {
	binary, err := Build(ctx, DriverPackage)
	if err != nil {
		return nil, err
	}
	socket, err := c.NewSocket()
	if err != nil {
		return nil, err
	}
	if config.Dir == "" {
		config.Dir = filepath.Join(filepath.Dir(socket), "disk")
	}
	process, err := c.StartProcess("driver-"+filepath.Base(config.NodeID), Command{
		Path: binary,
		Args: slices.Concat([]string{"--csi-address=" + socket}, config.Args(), args),
	})
	if err != nil {
		return nil, err
	}
	d := &Driver{Process: process, Socket: socket, Config: config}
	return d, d.AwaitListening(ctx)
}

// AwaitListening returns once the socket accepts connections, as after a Restart.
func (d *Driver) AwaitListening(ctx context.Context) error {
	return d.await(ctx, func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", d.Socket)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// Volumes reads the driver's volumes from its disk, even while it is down.
func (d *Driver) Volumes() ([]driver.Volume, error) { return driver.ReadVolumes(d.Config.Dir) }
