// Package sidecar assembles the two roles of csi-node-provisioner: the sidecar,
// which serves one driver on one node, and the coordinator, which does for one
// driver what no single node can. docs/design.md describes both.
package sidecar

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	csimetrics "github.com/kubernetes-csi/csi-lib-utils/metrics"
	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/driver"
)

// Run serves the driver at c.CSIAddress on node c.NodeName until ctx ends. It
// waits for the driver and the API server, and outlives both. Before it returns,
// it withdraws the node's labels, hands over the coordinator's role and lets
// calls under way finish.
func Run(ctx context.Context, c Config) error {
	if err := c.validateSidecar(); err != nil {
		return err
	}
	clients, err := newClients(c)
	if err != nil {
		return err
	}
	p := &process{config: c, clients: clients, reviewer: clients.reviewer(c, rbac.Provision, optionalRules(c)...)}
	return serving(ctx, c, p.runSidecar)
}

func (p *process) runSidecar(ctx context.Context, server *server) error {
	for {
		err := p.runConnection(ctx, server)
		if !errors.As(err, new(startOver)) || ctx.Err() != nil {
			return unlessStopped(ctx, err)
		}
		klog.FromContext(ctx).Info("Starting over", "because", err)
	}
}

func (p *process) runConnection(ctx context.Context, server *server) error {
	c := p.config
	calls := csimetrics.NewCSIMetricsManagerWithOptions("", csimetrics.WithProcessStartTime(false))
	client, err := csiclient.New(c.CSIAddress, c.Timeout, calls.RecordMetrics)
	if err != nil {
		return err
	}
	defer client.Close() //nolint:errcheck // Nothing is in flight by then.

	s := &connection{process: p, registry: prometheus.NewRegistry()}
	server.waitingFor("the driver at " + c.CSIAddress)
	if s.driver, err = driver.Await(ctx, client); err != nil {
		return err
	}
	if faults := driverNameFaults(s.driver.Name); len(faults) > 0 {
		return fmt.Errorf("the driver's name %q is not valid: %s", s.driver.Name, faults[0])
	}
	calls.SetDriverName(s.driver.Name)

	server.waitingFor("the lock on the state directory")
	closeStore := s.openStore(ctx)
	defer closeStore()
	server.waitingFor("the API server, and permission to provision")
	s.events = events.NewRecorder(ctx, p.clients.events.CoreV1(), s.driver.Name+"_"+names.Route(c.NodeName), c.NodeName)
	defer s.events.Close()
	if s.grant, err = p.reviewer.Await(ctx, warnOfRevocation(s.events, events.Node(c.NodeName))); err != nil {
		return err
	}
	s.routed = s.wantsRouting() && !p.leasesRefused.Load()
	s.problems = append(s.problems, s.grant.Lacking()...)
	s.metrics = metrics.NewCluster(s.registry)
	s.reportStore()
	s.checkHooks(ctx)

	n, err := s.assemble(ctx)
	if err != nil {
		return err
	}
	klog.FromContext(ctx).Info("Serving", "driver", s.driver.Name, "node", c.NodeName, "topology", s.driver.Segment, "routed", s.routed)
	server.show(n.unready, s.registry, calls.GetRegistry())
	return n.run(ctx)
}

// run runs the parts until ctx ends or the sidecar has to start over.
func (n *node) run(ctx context.Context) error {
	ctx, n.stop = context.WithCancelCause(ctx)
	defer n.stop(nil)
	n.add("driver", n.followDriver)
	work := func(ctx context.Context) { follow(ctx, n.caches, n.parts...) }
	loop.All(ctx, work, n.followPermissions)
	n.signOff(ctx)
	return context.Cause(ctx)
}

func (n *node) followDriver(ctx context.Context) {
	n.running.Store(ctx.Err() == nil)
	defer n.running.Store(false)
	if err := n.driver.Follow(ctx, n.config.probeInterval(), n.config.RescueGrace); err != nil {
		n.stop(startOver("the driver came back with other properties"))
	}
}

func (n *node) followPermissions(ctx context.Context) {
	changed := n.reviewer.AwaitChange(ctx, n.grant)
	if changed {
		n.stop(startOver("the permissions have changed"))
	}
}

func (n *node) signOff(ctx context.Context) {
	if n.heartbeat == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	if err := n.heartbeat.SignOff(ctx); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot sign off; the heartbeat will expire")
	}
}

// RunCoordinator stands for election as the coordinator of c.Driver, on its own,
// until ctx ends. Any number may run. It returns once everything has stopped.
func RunCoordinator(ctx context.Context, c Config) error {
	if err := c.validateCoordinator(); err != nil {
		return err
	}
	clients, err := newClients(c)
	if err != nil {
		return err
	}
	p := &process{config: c, clients: clients, reviewer: clients.reviewer(c, rbac.Coordinate, coordinatorExtras(c)...)}
	return serving(ctx, c, p.runCoordinator)
}

// runCoordinator joins the election anew whenever its permissions change.
func (p *process) runCoordinator(ctx context.Context, server *server) error {
	c := p.config
	host, err := os.Hostname()
	if err != nil {
		return fmt.Errorf("find the host name: %w", err)
	}
	identity := fmt.Sprintf("%s_%s", host, uuid.NewUUID())
	recorder := events.NewRecorder(ctx, p.clients.coordinator.CoreV1(), c.Driver+"_coordinator", "")
	defer recorder.Close()
	self := &corev1.ObjectReference{
		APIVersion: "coordination.k8s.io/v1", Kind: "Lease", Namespace: c.leaseNamespace(), Name: names.CoordinatorLease(c.Driver),
	}
	serveWebhook, judge, err := p.webhook(ctx)
	if err != nil {
		return err
	}
	if serveWebhook != nil {
		var serving sync.WaitGroup
		defer serving.Wait()
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		serving.Go(func() { serveWebhook(ctx) })
	}
	for ctx.Err() == nil {
		server.waitingFor("the API server, and permission to coordinate")
		grant, err := p.reviewer.Await(ctx, warnOfRevocation(recorder, self))
		if err != nil {
			return unlessStopped(ctx, err)
		}
		registry := prometheus.NewRegistry()
		co := &coordinator{
			config: c, clients: p.clients, driver: c.Driver, grant: grant,
			metrics: metrics.NewCluster(registry), events: recorder, self: self, judge: judge,
		}
		co.join(identity, true, registry)
		server.show(func() string { return "" }, registry)
		p.whileGranted(ctx, grant, co.election.Run)
	}
	return nil
}

// whileGranted runs work until ctx ends or the permissions change.
func (p *process) whileGranted(ctx context.Context, grant rbac.Grant, work runner) {
	ctx, stop := context.WithCancel(ctx)
	loop.All(ctx, work, func(ctx context.Context) {
		defer stop()
		p.reviewer.AwaitChange(ctx, grant)
	})
}

func warnOfRevocation(recorder *events.Recorder, about events.Subject) func(lack string) {
	return func(lack string) {
		recorder.WarnOnce(about, names.PermissionRevoked, "A permission has been revoked. Now %s.", lack)
	}
}

// unlessStopped drops an error that only says that the process was asked to stop.
func unlessStopped(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil
	}
	return err
}
