package sidecar

import (
	"context"
	"errors"
	"fmt"
	"slices"

	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/capacity"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/everynode"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/expand"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/inventory"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/modify"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/provision"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/readiness"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/standalone"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// A feature is one thing that a sidecar does for its node.
type feature struct {
	name string
	// enabled is its switch, or nil if it is always on.
	enabled func(Config) bool
	// rules are the permissions that it needs beyond those to provision. Without them it is off, and status says why.
	rules *rbac.Feature
	// when is nil unless the feature depends on whether there is a coordinator.
	when func(*connection) bool
	// serves is what it does for bound claims, which the coordinator then routes here.
	serves model.Operations
	// build starts nothing. It returns no runner if the driver cannot support the feature.
	build func(*node, context.Context) (runner, error)
}

// features are built in this order, so each can use those above it.
var features = []feature{
	{name: "inventory", build: (*node).buildInventory},
	{name: "poller", build: (*node).buildPoller},
	{name: "capacity", build: (*node).buildPublisher, enabled: func(c Config) bool { return c.EnableCapacity }, rules: rbac.PublishCapacity},
	{name: "readiness", build: (*node).buildReadiness, rules: rbac.LabelNodes},
	{name: "provision", build: (*node).buildProvisioner},
	{name: "everynode", build: (*node).buildEveryNode},
	{name: "expand", build: (*node).buildExpander, enabled: func(c Config) bool { return c.EnableResize }, rules: rbac.Resize, serves: model.Resize},
	{name: "modify", build: (*node).buildModifier, enabled: func(c Config) bool { return c.EnableModify }, rules: rbac.Modify, serves: model.Modify},
	{name: "audit", build: (*node).buildAuditor},
	{name: "heartbeat", build: (*node).buildHeartbeat, rules: rbac.Heartbeat},
	{name: "election", build: (*node).buildElection, when: (*connection).wantsRouting},
	{name: "standalone", build: (*node).buildStandalone, when: (*connection).unrouted},
	{name: "retain", build: (*node).buildRetainer, when: (*connection).unrouted, rules: rbac.LabelNodes},
}

func (f feature) wanted(c Config) bool { return f.enabled == nil || f.enabled(c) }

func (f feature) runsOn(s *connection) bool {
	allowed := f.rules == nil || s.grant.Allows(f.rules)
	fitsMode := f.when == nil || f.when(s)
	return f.wanted(s.config) && allowed && fitsMode
}

// optionalRules returns the permissions that a sidecar would use, and can do without.
func optionalRules(c Config) []*rbac.Feature {
	rules := []*rbac.Feature{rbac.PatchClaims}
	if c.Routing && c.Coordinator {
		rules = append([]*rbac.Feature{rbac.Coordinate}, coordinatorExtras(c)...)
	}
	for _, f := range features {
		if f.rules != nil && f.wanted(c) && !slices.Contains(rules, f.rules) {
			rules = append(rules, f.rules)
		}
	}
	return rules
}

// assemble builds the features that run on a connection.
func (s *connection) assemble(ctx context.Context) (*node, error) {
	c := s.config
	settings, err := s.volumeSettings(ctx)
	if err != nil {
		return nil, err
	}
	n := &node{connection: s, writer: client.NewWriter(s.clients.api.CoreV1(), s.events, s.grant.Allows(rbac.PatchClaims))}
	scope := state.Routed(c.NodeName)
	if !s.routed {
		scope = standalone.Scope(c.NodeName, s.driver.Segment)
	}
	n.local = state.New(state.Options{
		API: s.clients.api, Watch: s.clients.watch, NodeName: c.NodeName, Driver: s.driver,
		Planner: volume.NewPlanner(settings, s.driver.Info, c.NodeName), Scope: scope,
	})
	n.local.Planner.Pinner = &volume.Pinner{
		Node: c.NodeName, Segment: s.driver.Segment, Labels: n.local.Labels, Nodes: s.clients.api.CoreV1().Nodes(),
	}
	n.caches = n.local.Caches()
	for _, f := range features {
		if !f.runsOn(s) {
			continue
		}
		run, err := f.build(n, ctx)
		if err != nil {
			return nil, err
		}
		if run != nil {
			n.add(f.name, run)
			n.serves |= f.serves
		}
	}
	return n, nil
}

func (n *node) buildInventory(ctx context.Context) (runner, error) {
	last, err := n.lastReport(ctx)
	if err != nil {
		return nil, err
	}
	dir := ""
	if n.disk != nil {
		dir = n.disk.InventoryDir()
	}
	n.journal = journal.New(journal.Options{
		Node: n.config.NodeName, Segment: n.driver.Segment, Labels: n.local.Labels,
		Store: n.store, Found: n.found, Inventory: journal.NewInventory(dir),
		Driver: n.driver.Client, Cluster: n.local.Live, Locks: &n.local.Locks, PVsOf: n.local.PVsOf,
		Peers: inventory.Peers{
			Local: n.local, Leases: n.clients.api.CoordinationV1().Leases(n.config.leaseNamespace()),
			Clock: &n.clients.Clock, Sources: n.clients.sources(n.clients.api),
		},
	})
	n.inventory = inventory.New(inventory.Options{
		Local: n.local, Journal: n.journal, Disk: n.disk, LastReport: last,
		Pod: n.config.PodName, Events: n.events, Changed: n.findingsChanged,
	})
	metrics.Node{
		DriverReady:     n.driver.Up,
		BackingOff:      func() bool { return len(n.local.Backoff.Causes()) > 0 },
		JournalDurable:  n.inventory.Durable,
		OpenRecords:     func() int { return len(n.journal.Unfinished()) },
		UnusableRecords: func() int { return len(n.found.Unusable) },
	}.Register(n.registry)
	return n.inventory.Run, nil
}

func (n *node) buildPoller(context.Context) (runner, error) {
	c := n.config
	reserve, err := capacity.ParseReserve(c.MinFree)
	if err != nil {
		return nil, err
	}
	publish := n.grant.Allows(rbac.PublishCapacity) && n.driver.Can.Capacity
	n.capacity.Poller = capacity.NewPoller(capacity.PollerOptions{
		Local: n.local, Reserve: reserve, Poll: c.CapacityPollInterval, Workers: c.CapacityThreads, Grace: c.RescueGrace,
		ForLate: publish, ForImmediate: publish && c.CapacityForImmediateBinding,
	})
	return n.capacity.Run, nil
}

func (n *node) buildPublisher(ctx context.Context) (runner, error) {
	if !n.driver.Can.Capacity {
		n.problem(ctx, "--enable-capacity has no effect: the driver lacks the GET_CAPACITY capability")
		return nil, nil
	}
	c := n.config
	owners, err := n.capacityOwners(ctx)
	if err != nil {
		return nil, err
	}
	publisher := capacity.NewPublisher(capacity.PublisherOptions{
		Local: n.local, Poller: n.capacity.Poller, Owners: owners,
		API:     n.clients.capacity.StorageV1().CSIStorageCapacities(c.Namespace),
		Watch:   n.clients.watch.StorageV1().CSIStorageCapacities(c.Namespace),
		Workers: c.CapacityThreads, RetryStart: c.RetryIntervalStart, RetryMax: min(c.RetryIntervalMax, loop.ResyncPeriod),
	})
	publisher.Gauges().Register(n.registry)
	n.capacity.Publisher = publisher
	n.caches = append(n.caches, publisher.Objects)
	return publisher.Run, nil
}

// capacityOwners does without an owner that cannot be had: the coordinator
// withdraws the objects of a node that is gone in any case.
func (n *node) capacityOwners(ctx context.Context) (owners []metav1.OwnerReference, err error) {
	c := n.config
	err = loop.Persist(ctx, "Cannot look up the owner for capacity objects", func() (err error) {
		owners, err = capacity.FindOwners(ctx, n.clients.metadata, c.Namespace, c.PodName, c.CapacityOwnerRefLevel)
		if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || errors.Is(err, capacity.ErrNoOwner) {
			n.problem(ctx, fmt.Sprintf("capacity objects get no owner: %v", err))
			return nil
		}
		return err
	})
	return owners, err
}

func (n *node) buildReadiness(context.Context) (runner, error) {
	publisher := n.capacity.Publisher
	marker := readiness.New(readiness.Options{
		Local: n.local, Nodes: n.clients.unthrottled.CoreV1().Nodes(), HasCapacity: n.capacity.HasCapacity,
		Advertised: func() bool { return publisher == nil || publisher.Complete() },
	})
	n.capacity.OnMeasured(func(string, bool) { marker.Changed() })
	if publisher != nil {
		publisher.Objects.OnEach(func(*storagev1.CSIStorageCapacity) { marker.Changed() })
	}
	n.capacity.Label = marker.Mark
	n.caches = append(n.caches, marker.Registration)
	return marker.Run, nil
}

func (n *node) buildProvisioner(ctx context.Context) (runner, error) {
	c := n.config
	return provision.New(klog.FromContext(ctx), provision.Options{
		Local: n.local, Journal: n.journal, Sources: n.clients.sources(n.clients.api), Writer: n.writer, Capacity: &n.capacity,
		Events: n.events, EventAPI: n.clients.events.CoreV1(), Registry: n.registry, Metrics: n.metrics,
		Workers: c.WorkerThreads, RetryStart: c.RetryIntervalStart, RetryMax: c.RetryIntervalMax,
		Grace: c.RescueGrace, KeepVolumeMode: c.PreventVolumeModeConversion, CheckDisk: n.store.Check, FollowSources: !n.routed,
		OwnNamespace: c.leaseNamespace(),
	}).Run, nil
}

func (n *node) buildEveryNode(context.Context) (runner, error) {
	c := n.config
	return everynode.New(everynode.Options{
		Local: n.local, Journal: n.journal, Events: n.events, Reports: n.otherReports, Changed: n.copiesChanged,
		Poll: c.CapacityPollInterval, RetryStart: c.RetryIntervalStart, RetryMax: c.RetryIntervalMax,
	}).Run, nil
}

func (n *node) buildExpander(context.Context) (runner, error) {
	c := n.config
	return expand.New(expand.Options{
		Local: n.local, Events: n.events, Changed: n.capacity.Changed,
		Workers: min(c.WorkerThreads, 10), RetryStart: c.RetryIntervalStart, RetryMax: c.RetryIntervalMax,
	}).Run, nil
}

func (n *node) buildModifier(context.Context) (runner, error) {
	c := n.config
	return modify.New(modify.Options{
		Local: n.local, Events: n.events, ExtraMetadata: c.ExtraModifyMetadata,
		Workers: min(c.WorkerThreads, 10), RetryStart: c.RetryIntervalStart, RetryMax: c.RetryIntervalMax,
	}).Run, nil
}

func (n *node) buildAuditor(context.Context) (runner, error) {
	if n.auditOff() != "" {
		return nil, nil
	}
	n.auditor = inventory.NewAuditor(inventory.AuditOptions{
		Local: n.local, Journal: n.journal, Interval: n.config.AuditInterval, Changed: n.findingsChanged,
	})
	return n.auditor.Run, nil
}

func (n *node) buildStandalone(context.Context) (runner, error) {
	c := n.config
	n.standalone = standalone.New(standalone.Options{
		Local: n.local, Journal: n.journal, Sources: n.clients.sources(n.clients.api),
		Writer: n.writer, Events: n.events, Metrics: n.metrics,
		Serves: n.serves, Report: n.report, Spaces: n.capacity.Spaces, Bid: c.ImmediateBinding,
		BaseDelay: c.ImmediateBaseDelay, MaxDelay: c.ImmediateMaxDelay,
		Grace: c.RescueGrace, SweepWorkers: c.CloningProtectionThreads, SweepInterval: c.SnapshotOrphanSweepInterval,
	})
	return n.standalone.Run, nil
}

func (n *node) buildRetainer(context.Context) (runner, error) {
	return n.standalone.Retainer().Run, nil
}
