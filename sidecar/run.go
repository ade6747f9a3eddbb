// Package sidecar assembles the two roles of csi-node-provisioner: the sidecar,
// which serves one driver on one node, and the coordinator, which does for one
// driver what no single node can. docs/design.md describes both.
package sidecar

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync/atomic"

	csimetrics "github.com/kubernetes-csi/csi-lib-utils/metrics"
	"github.com/prometheus/client_golang/prometheus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/driver"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/inventory"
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
	return serving(ctx, c, func(server *server) error {
		p := &process{config: c, clients: clients, reviewer: clients.reviewer(c, rbac.Provision, optionalRules(c)...)}
		for {
			err := p.runConnection(ctx, server)
			if !errors.As(err, new(startOver)) || ctx.Err() != nil {
				return unlessStopped(ctx, err)
			}
			klog.FromContext(ctx).Info("Starting over", "because", err)
		}
	})
}

// A startOver is a change in what the sidecar's features were built from.
type startOver string

func (s startOver) Error() string { return string(s) }

// A process is what a sidecar keeps when it starts over.
type process struct {
	config   Config
	clients  *clients
	reviewer *rbac.Reviewer
	// leasesRefused says that no coordinator can route to the node, as Leases cannot be written.
	leasesRefused atomic.Bool
}

// A connection is the sidecar's work for as long as its driver and its permissions stay the same.
type connection struct {
	*process
	// routed says whether to count on a coordinator.
	routed   bool
	driver   *driver.Driver
	grant    rbac.Grant
	registry *prometheus.Registry
	metrics  *metrics.Cluster
	events   *events.Recorder

	// disk is nil if the journal is in memory.
	disk  *journal.Disk
	store journal.Store
	found journal.Contents
	// volatile says why the journal is in memory only, or is nil.
	volatile error
	// problems are set-up mistakes, for the status command.
	problems []string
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
	defer s.openStore(ctx)()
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

func warnOfRevocation(recorder *events.Recorder, about events.Subject) func(lack string) {
	return func(lack string) {
		recorder.WarnOnce(about, names.PermissionRevoked, "A permission has been revoked. Now %s.", lack)
	}
}

// wantsRouting reports whether the flags and RBAC allow for a coordinator. With --coordinator=false, the user has promised one.
func (s *connection) wantsRouting() bool {
	return s.config.Routing && s.grant.Allows(rbac.Heartbeat) && (!s.config.Coordinator || s.grant.Allows(rbac.Coordinate))
}

// openStore opens the journal's directory, or falls back on memory. It returns
// the function that closes it.
func (s *connection) openStore(ctx context.Context) (closeStore func()) {
	dir, err := s.config.stateDir()
	if err == nil {
		s.disk, s.found, err = journal.OpenDisk(ctx, filepath.Join(dir, s.driver.Name))
	}
	if err != nil {
		s.store, s.volatile = journal.Memory{}, fmt.Errorf("state directory %q: %w", dir, err)
		return func() {}
	}
	s.store = s.disk
	return func() { _ = s.disk.Close() } // The lock ends with the process in any case.
}

func (s *connection) reportStore() {
	node := events.Node(s.config.NodeName)
	if s.volatile != nil {
		problem := fmt.Sprintf("%s, so a crash can leak a volume: %v", journal.Volatile, s.volatile)
		s.events.Warn(node, names.JournalUnwritable, "%s. Point --state-dir at a writable directory on the node.", problem)
		s.problems = append(s.problems, problem)
	}
	for i, problem := range s.found.Unusable {
		s.events.Warn(node, names.JournalDamaged, "%s. Its volume is not touched, and may have no PV.", problem)
		if i < 5 { // Heartbeats stay small.
			s.problems = append(s.problems, problem)
		}
	}
}

// checkHooks warns of a hook that would wipe the journal, before it does. Without the sidecar's own pod it cannot tell.
func (s *connection) checkHooks(ctx context.Context) {
	c := s.config
	if s.disk == nil || c.PodName == "" || c.Namespace == "" || !s.grant.Allows(rbac.SeePods) {
		return
	}
	pod, err := s.clients.api.CoreV1().Pods(c.Namespace).Get(ctx, c.PodName, metav1.GetOptions{})
	if err != nil {
		return
	}
	dir, _ := c.stateDir() // It has been opened.
	if container := inventory.WipingHook(pod, dir); container != "" {
		problem := fmt.Sprintf("The preStop hook of container %s removes the state directory, so each restart of the pod can leak a volume. Point --state-dir at a hostPath that it leaves alone", container)
		s.events.Warn(events.Node(c.NodeName), names.JournalAtRisk, "%s.", problem)
		s.problems = append(s.problems, problem)
	}
}

func (c Config) stateDir() (string, error) {
	if c.StateDir != "" {
		return c.StateDir, nil
	}
	socket, isUnix := strings.CutPrefix(c.CSIAddress, "unix:")
	if !isUnix && !filepath.IsAbs(socket) {
		return "", fmt.Errorf("--csi-address %s is not a socket that it could be kept beside", c.CSIAddress)
	}
	return filepath.Join(filepath.Dir(socket), "csi-node-provisioner"), nil
}
