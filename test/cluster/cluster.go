// Package cluster runs a real Kubernetes control plane on loopback, and the
// drivers, sidecars and proxies around it, for tests, benchmarks and the demo.
// It needs Linux, but neither root nor containers.
//
// Nodes are plain API objects with no kubelet. Pods are scheduled but never
// run, and a scheduled pod goes away only if its grace period is zero.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// Options adjusts a cluster. The zero value is a complete control plane.
type Options struct {
	// NoScheduler leaves the scheduler out, for callers that select nodes themselves.
	NoScheduler bool
	// LogDir receives the processes' logs, and outlives the cluster. By
	// default they go with it.
	LogDir string
	// These follow the default flags, and so override them.
	APIServerArgs, ControllerManagerArgs, SchedulerArgs []string
}

// Cluster is a running control plane, and the owner of all that is started
// through it. Its methods are safe for concurrent use.
type Cluster struct {
	// Config, Client and the file Kubeconfig act as the administrator. The
	// first two have no rate limit.
	Config     *rest.Config
	Client     kubernetes.Interface
	Kubeconfig string
	// Dir is scratch space that Stop removes.
	Dir string
	// Scheduler is nil with [Options.NoScheduler].
	Etcd, APIServer, ControllerManager, Scheduler *Process

	options Options
	files   atomic.Int64 // Numbers the logs and kubeconfigs.

	mu       sync.Mutex
	cleanups []func()
}

// Start returns once the control plane serves, installing its binaries first
// if need be. ctx bounds only the start: the cluster runs until Stop.
func Start(ctx context.Context, options Options) (*Cluster, error) {
	dir, err := shortTempDir()
	if err != nil {
		return nil, err
	}
	c := &Cluster{Dir: dir, options: options}
	if err := c.startControlPlane(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("start the control plane: %w", err), c.Stop())
	}
	return c, nil
}

// Stop kills the cluster's processes and proxies, newest first, and removes
// its files. Calling it again does nothing.
func (c *Cluster) Stop() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, cleanup := range slices.Backward(c.cleanups) {
		cleanup()
	}
	c.cleanups = nil
	return os.RemoveAll(c.Dir)
}

func (c *Cluster) onStop(cleanup func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cleanups = append(c.cleanups, cleanup)
}

// StartProcess starts a process that ends with the cluster. Unless the command
// has a log file, it gets one whose name includes label.
func (c *Cluster) StartProcess(label string, command Command) (*Process, error) {
	if command.LogFile == "" {
		dir := cmp.Or(c.options.LogDir, c.path("logs"))
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return nil, err
		}
		// A label may hold a node's name, which is too long for a file's.
		command.LogFile = filepath.Join(dir, fmt.Sprintf("%02d-%.60s.log", c.files.Add(1), label))
	}
	p, err := StartProcess(command)
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", label, err)
	}
	c.onStop(p.Kill)
	return p, nil
}

func (c *Cluster) path(name string) string { return filepath.Join(c.Dir, name) }
