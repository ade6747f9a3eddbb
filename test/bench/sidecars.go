package main

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A deployment is a subject's sidecar on every node.
type deployment struct {
	all []*cluster.Process
	// coordinator is nil for the peer. ordinary is any sidecar without a role.
	coordinator, ordinary *cluster.Sidecar
}

// deploy starts a sidecar on each node, and returns once they serve and are idle.
func (r *rig) deploy(ctx context.Context, s subject, args ...string) (d deployment, err error) {
	byNode := map[string]*cluster.Sidecar{}
	for _, n := range r.nodes {
		if byNode[n.name], err = r.startSidecar(ctx, s, n, args...); err != nil {
			return d, err
		}
		d.all = append(d.all, byNode[n.name].Process)
	}
	if err := r.awaitServing(ctx, len(r.nodes)); err != nil {
		return d, err
	}
	if err := r.probe(ctx); err != nil {
		return d, err
	}
	holder, err := r.leaseHolder(ctx)
	if err != nil {
		return d, err
	}
	standby, err := r.holderOf(ctx, "standby")
	if err != nil {
		return d, err
	}
	for name, sidecar := range byNode {
		if holder == "node/"+name {
			d.coordinator = sidecar
		} else if standby != "node/"+name {
			d.ordinary = sidecar
		}
	}
	if s.ours && d.coordinator == nil {
		return d, errors.New("no sidecar holds the coordinator's Lease")
	}
	return d, r.awaitIdle(ctx, d.all...)
}

func (r *rig) startSidecar(ctx context.Context, s subject, n *node, args ...string) (*cluster.Sidecar, error) {
	options := cluster.SidecarOptions{Binary: s.binary, Node: n.name, Socket: n.socket, Kubeconfig: r.sidecarKubeconfig, Args: args}
	if s.ours {
		options.Args = slices.Concat(args, []string{"--enable-resize", "--enable-modify"})
		if options.HTTP = r.bench.profile != ""; options.HTTP {
			options.Args = append(options.Args, "--enable-pprof")
		}
	}
	sidecar, err := r.StartSidecar(ctx, options)
	if err == nil {
		r.running = append(r.running, sidecar)
	}
	return sidecar, err
}

// startCoordinator starts our coordinator as a process of its own.
func (r *rig) startCoordinator() (_ *cluster.Sidecar, err error) {
	coordinator := &cluster.Sidecar{}
	if coordinator.Address, err = r.FreeAddress(); err != nil {
		return nil, err
	}
	args := []string{
		"coordinator", "--driver=" + driverName, "--kubeconfig=" + r.sidecarKubeconfig, "--http-endpoint=" + coordinator.Address, "--enable-pprof",
	}
	command := cluster.Command{Path: r.bench.sidecar, Args: args, Env: []string{"NAMESPACE=" + namespace}}
	if coordinator.Process, err = r.StartProcess("coordinator", command); err != nil {
		return nil, err
	}
	r.running = append(r.running, coordinator)
	return coordinator, nil
}

// undeploy stops the sidecars and coordinators, and removes what would let the
// next ones pass for started.
func (r *rig) undeploy(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, r.bench.timeout)
	defer cancel()
	var errs []error
	for _, s := range r.running {
		errs = append(errs, s.Stop(ctx))
	}
	r.running = nil
	return errors.Join(append(errs,
		r.api.StorageV1().CSIStorageCapacities(namespace).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}),
		r.api.CoordinationV1().Leases(namespace).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}),
	)...)
}

// awaitServing waits for so many nodes to publish their capacity, a sign of life
// that both binaries give. The peer may still be listing PVs by then.
func (r *rig) awaitServing(ctx context.Context, nodes int) error {
	return r.await(ctx, "the sidecars to publish capacity", 4*pollInterval, func(ctx context.Context) (bool, error) {
		published, err := r.api.StorageV1().CSIStorageCapacities(namespace).List(ctx, metav1.ListOptions{})
		return err == nil && len(published.Items) >= nodes, err
	})
}

// leaseHolder is empty if there is no coordinator.
func (r *rig) leaseHolder(ctx context.Context) (string, error) { return r.holderOf(ctx, "coordinator") }

func (r *rig) holderOf(ctx context.Context, role string) (string, error) {
	lease, err := r.api.CoordinationV1().Leases(namespace).Get(ctx, driverName+"-"+role, metav1.GetOptions{})
	if err != nil {
		return "", ignoreNotFound(err)
	}
	return ptr.Deref(lease.Spec.HolderIdentity, ""), nil
}

// probe takes one claim through its life on the first node, to prove that all of its path works.
func (r *rig) probe(ctx context.Context) error {
	claim, err := r.createClaim(ctx, selectedClaim(r.newName("probe"), r.nodeFor(0)))
	if err != nil {
		return err
	}
	return r.finishProbe(ctx, claim)
}

func (r *rig) finishProbe(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	claim, err := r.awaitClaim(ctx, claim, "be Bound", isBound)
	if err != nil {
		return err
	}
	if err := r.claims(claim.Namespace).Delete(ctx, claim.Name, metav1.DeleteOptions{}); err != nil {
		return err
	}
	return r.await(ctx, "the probe's PV to go", pollInterval, func(ctx context.Context) (bool, error) {
		_, err := r.api.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
		return apierrors.IsNotFound(err), ignoreNotFound(err)
	})
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
