package sidecar

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/audit"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/everynode"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/expand"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/inventory"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/provision"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// A node is a stint's parts, wired together. Those that are off are nil.
type node struct {
	*stint
	local     *state.View
	journal   *journal.Journal
	inventory *inventory.Keeper
	writer    *client.Writer
	room      *room

	heartbeat   *lease.Heartbeat
	coordinator *coordinator
	auditor     *audit.Auditor
	// findings announces them where there is no coordinator to.
	findings *loop.Task

	caches  cache.Set
	parts   []func(context.Context)
	running atomic.Bool
}

func (s *stint) assemble(ctx context.Context) (*node, error) {
	c := s.config
	settings, err := s.volumeSettings(ctx)
	if err != nil {
		return nil, err
	}
	n := &node{stint: s, writer: client.NewWriter(s.clients.api.CoreV1(), s.events, s.grant.Allows(rbac.PatchClaims))}
	n.local = state.New(state.Options{
		API: s.clients.api, Watch: s.clients.watch, NodeName: c.NodeName, Driver: s.driver,
		Planner: volume.NewPlanner(settings, s.driver.Info, c.NodeName), Routed: s.routed(),
	})
	n.caches = n.local.Caches()
	if err := n.addJournal(ctx); err != nil {
		return nil, err
	}
	if err := n.addRoom(ctx); err != nil {
		return nil, err
	}
	n.addVolumes(klog.FromContext(ctx))
	n.addAudit()
	n.addHeartbeat()
	if s.routed() {
		n.addElection()
	} else {
		n.addSelfReliance()
	}
	return n, nil
}

func (n *node) add(name string, run func(context.Context)) {
	n.parts = append(n.parts, loop.Named(name, run))
}

// run runs the parts until ctx ends or the driver changes.
func (n *node) run(ctx context.Context) (err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	n.add("driver", func(ctx context.Context) {
		defer stop()
		n.running.Store(ctx.Err() == nil)
		defer n.running.Store(false)
		err = n.driver.Follow(ctx, n.config.probeInterval(), n.config.RescueGrace)
	})
	follow(ctx, n.caches, n.parts...)

	if n.heartbeat != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
		defer cancel()
		if err := n.heartbeat.SignOff(ctx); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot sign off; the heartbeat will expire")
		}
	}
	return err
}

func (n *node) unready() string {
	switch {
	case !n.running.Load():
		return "starting or stopping"
	case !n.driver.Up():
		return "the driver does not answer"
	case n.local.Node() == nil:
		return "there is no Node named " + n.config.NodeName
	}
	return ""
}

func (s *stint) volumeSettings(ctx context.Context) (volume.Settings, error) {
	c := s.config
	settings := volume.Settings{
		NamePrefix: c.VolumeNamePrefix, NameUIDLength: c.VolumeNameUUIDLength, DefaultFSType: c.DefaultFSType,
		StrictTopology: c.StrictTopology, ExtraMetadata: c.ExtraCreateMetadata, PublishReadOnly: c.ControllerPublishReadOnly,
	}
	if c.VolumeAttributesClass != nil {
		settings.AttributesClasses = *c.VolumeAttributesClass
		return settings, nil
	}
	return settings, persist(ctx, "Cannot discover the storage API", func() error {
		served, err := s.clients.vital.Discovery().ServerResourcesForGroupVersion("storage.k8s.io/v1")
		settings.AttributesClasses = err == nil &&
			slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Kind == "VolumeAttributesClass" })
		return err
	})
}

func (n *node) addJournal(ctx context.Context) error {
	last, err := n.lastReport(ctx)
	if err != nil {
		return err
	}
	dir := ""
	if n.disk != nil {
		dir = n.disk.InventoryDir()
	}
	n.journal = journal.New(journal.Options{
		Node: n.config.NodeName, Segment: n.driver.Segment, Labels: n.local.Labels, Store: n.store, Found: n.found, Inventory: journal.NewInventory(dir),
		Driver: n.driver.Client, Cluster: journal.Live(n.clients.api.CoreV1()), Locks: &n.local.Locks, PVsOf: n.local.PVsOf,
	})
	n.inventory = inventory.New(inventory.Options{
		Local: n.local, Journal: n.journal, Disk: n.disk, LastReport: last, Events: n.events, Changed: n.findingsChanged,
	})
	n.add("inventory", n.inventory.Run)
	metrics.Node{
		DriverReady:     n.driver.Up,
		BackingOff:      func() bool { return len(n.local.Backoff.Causes()) > 0 },
		JournalDurable:  n.inventory.Durable,
		OpenRecords:     func() int { return len(n.journal.Unfinished()) },
		UnusableRecords: func() int { return len(n.found.Unusable) },
	}.Register(n.registry)
	return nil
}

func (n *node) addVolumes(logger klog.Logger) {
	c := n.config
	n.add("provision", provision.New(logger, provision.Options{
		Local: n.local, Journal: n.journal, Sources: n.clients.sources(n.clients.api), Writer: n.writer, Room: n.room,
		Events: n.events, EventAPI: n.clients.events.CoreV1(), Registry: n.registry, Metrics: n.metrics,
		Workers: c.WorkerThreads, RetryStart: c.RetryIntervalStart, RetryMax: c.RetryIntervalMax,
		Grace: c.RescueGrace, KeepVolumeMode: c.PreventVolumeModeConversion, CheckDisk: n.store.Check,
	}).Run)
	n.add("everynode", everynode.New(everynode.Options{
		Local: n.local, Journal: n.journal, Events: n.events, Reports: n.otherReports, Changed: func() { n.room.Changed(); n.reportChanged() },
		Poll: c.CapacityPollInterval, RetryStart: c.RetryIntervalStart, RetryMax: c.RetryIntervalMax,
	}).Run)
	if n.grant.Allows(rbac.Resize) {
		n.add("expand", expand.New(expand.Options{
			Local: n.local, Events: n.events, Changed: n.room.Changed,
			Workers: min(c.WorkerThreads, 10), RetryStart: c.RetryIntervalStart, RetryMax: c.RetryIntervalMax,
		}).Run)
	}
}

func (n *node) auditOff() string {
	switch {
	case !n.driver.Can.List:
		return "the driver has no ListVolumes"
	case n.config.AuditInterval == 0:
		return "--audit-interval is 0"
	}
	return ""
}

func (n *node) findingsChanged() {
	if n.reportChanged(); n.findings != nil {
		n.findings.Kick()
	}
}

func (n *node) addAudit() {
	if n.auditOff() != "" {
		return
	}
	n.auditor = audit.New(audit.Options{Local: n.local, Journal: n.journal, Interval: n.config.AuditInterval, Changed: n.findingsChanged})
	n.add("audit", n.auditor.Run)
}
