// Demo shows where pods' volumes land and why, and a drain that moves one, on a real
// control plane with real driver and sidecar processes. It fails if any step does not happen.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

func main() {
	keep := flag.Bool("keep", false, "keep the cluster and its pods until Ctrl-C, and print a kubeconfig")
	d := &demo{}
	flag.StringVar(&d.program, "sidecar", "", "`path` of a sidecar binary to run, rather than building one")
	flag.StringVar(&d.mover, "mover", "", "`path` of a mover binary to run, rather than building one")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	err := d.run(ctx, *keep)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func (d *demo) run(ctx context.Context, keep bool) error {
	heading("Starting etcd, kube-apiserver, kube-controller-manager and kube-scheduler on loopback")
	c, err := cluster.Start(ctx, cluster.Options{})
	if err != nil {
		return err
	}
	d.cluster = c
	err = d.play(ctx, keep)
	switch {
	case err != nil && ctx.Err() != nil:
		err = errors.New("interrupted")
	case err != nil:
		d.showSidecarLogs()
	}
	heading("Stopping the cluster and removing its files")
	return errors.Join(err, c.Stop())
}

func (d *demo) play(ctx context.Context, keep bool) error {
	if err := d.startCoordinator(ctx); err != nil {
		return err
	}
	if err := d.startNodes(ctx); err != nil {
		return err
	}
	if err := d.placeWorkloads(ctx); err != nil {
		return err
	}
	if keep {
		return d.keepRunning(ctx)
	}
	if err := d.deleteWorkloads(ctx); err != nil {
		return err
	}
	return d.drain(ctx)
}

func (d *demo) keepRunning(ctx context.Context) error {
	kubectl, err := cluster.KubernetesBinary(ctx, "kubectl")
	if err != nil {
		return err
	}
	heading("The cluster runs until Ctrl-C. In another terminal:")
	say("export KUBECONFIG=%s", d.cluster.Kubeconfig)
	say("%s get pods,pvc,pv,csistoragecapacities -o wide", kubectl)
	say("Logs and the nodes' disks are under %s.", d.cluster.Dir)
	<-ctx.Done()
	return nil
}
