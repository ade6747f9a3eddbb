package cluster

import (
	"context"
	"slices"
)

// StartSnapshotController installs the snapshot API, and runs Kubernetes' snapshot controller with its default flags, and args.
func (c *Cluster) StartSnapshotController(ctx context.Context, args ...string) (*Process, error) {
	binary, err := SnapshotterBinary(ctx, "snapshot-controller")
	if err != nil {
		return nil, err
	}
	if err := c.InstallSnapshotCRDs(ctx); err != nil {
		return nil, err
	}
	// All tests share it, so its default of five requests a second would have them wait for each other.
	args = slices.Concat([]string{"--kubeconfig=" + c.Kubeconfig, "--kube-api-qps=200", "--kube-api-burst=400"}, args)
	return c.StartProcess("snapshot-controller", Command{Path: binary, Args: args})
}

// StartSnapshotter runs Kubernetes' csi-snapshotter for the driver at socket, on one node.
func (c *Cluster) StartSnapshotter(ctx context.Context, node, socket, kubeconfig string) (*Process, error) {
	binary, err := SnapshotterBinary(ctx, "csi-snapshotter")
	if err != nil {
		return nil, err
	}
	return c.StartProcess("snapshotter-"+node, Command{
		Path: binary, Env: []string{"NODE_NAME=" + node}, Args: []string{"--kubeconfig=" + kubeconfig, "--csi-address=" + socket, "--node-deployment"},
	})
}
