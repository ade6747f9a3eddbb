package cluster

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"syscall"
)

// These ports lie below Linux's ephemeral range, so that no outgoing connection
// takes one while its server restarts.
const firstPort, portCount = 20000, 10000

// FreeAddress returns a loopback host:port that is free, and that no other
// cluster on this machine will be given until this one stops.
func (c *Cluster) FreeAddress() (string, error) {
	for range portCount {
		address := fmt.Sprintf("127.0.0.1:%d", firstPort+rand.IntN(portCount))
		// An abstract socket is a machine-wide lock that ends with its process.
		lock, err := net.Listen("unix", "@csi-node-provisioner/"+address)
		if err != nil {
			continue
		}
		c.onStop(func() { _ = lock.Close() })
		if bindable(address) {
			return address, nil
		}
	}
	return "", errors.New("no free port on the loopback interface")
}

func bindable(address string) bool {
	// A child that is forked meanwhile would hold the port until its exec.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	listener, err := net.Listen("tcp", address)
	return err == nil && listener.Close() == nil
}

// NewSocket returns a path for a CSI socket, short enough to bind whatever the
// node is called. Its directory is new, because a sidecar keeps state there.
func (c *Cluster) NewSocket() (string, error) {
	dir, err := os.MkdirTemp(c.Dir, "node-")
	return filepath.Join(dir, "csi.sock"), err
}

// shortTempDir makes a directory that leaves room for sockets under it, whose
// paths are limited to 107 bytes.
func shortTempDir() (string, error) {
	const longestParent = 50
	parent := os.TempDir()
	if len(parent) > longestParent {
		parent = "/tmp"
	}
	return os.MkdirTemp(parent, "cluster-")
}
