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
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/audit"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/capacity"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/inventory"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/standalone"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// A node is the features that run on one driver connection. Those that are off are nil.
type node struct {
	*connection
	local     *state.View
	journal   *journal.Journal
	inventory *inventory.Keeper
	writer    *client.Writer
	capacity  capacity.Advertiser
	serves    model.Operations

	heartbeat   *lease.Heartbeat
	coordinator *coordinator
	auditor     *audit.Auditor
	standalone  *standalone.Sidecar

	caches  cache.Set
	parts   []func(context.Context)
	running atomic.Bool
	stop    context.CancelCauseFunc
}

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
	n.caches = n.local.Caches()
	for _, f := range features {
		if !f.runsOn(s) {
			continue
		}
		if run, err := f.build(n, ctx); err != nil {
			return nil, err
		} else if run != nil {
			n.add(f.name, run)
			n.serves |= f.serves
		}
	}
	return n, nil
}

func (n *node) add(name string, run func(context.Context)) {
	n.parts = append(n.parts, loop.Named(name, run))
}

// run runs the parts until ctx ends or the sidecar has to start over.
func (n *node) run(ctx context.Context) error {
	ctx, n.stop = context.WithCancelCause(ctx)
	defer n.stop(nil)
	n.add("driver", func(ctx context.Context) {
		n.running.Store(ctx.Err() == nil)
		defer n.running.Store(false)
		if n.driver.Follow(ctx, n.config.probeInterval(), n.config.RescueGrace) != nil {
			n.stop(startOver("the driver came back with other properties"))
		}
	})
	loop.All(ctx, func(ctx context.Context) { follow(ctx, n.caches, n.parts...) }, func(ctx context.Context) {
		if n.reviewer.AwaitChange(ctx, n.grant) {
			n.stop(startOver("the permissions have changed"))
		}
	})

	if n.heartbeat != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
		defer cancel()
		if err := n.heartbeat.SignOff(ctx); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot sign off; the heartbeat will expire")
		}
	}
	return context.Cause(ctx)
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

func (s *connection) volumeSettings(ctx context.Context) (volume.Settings, error) {
	c := s.config
	settings := volume.Settings{
		NamePrefix: c.VolumeNamePrefix, NameUIDLength: c.VolumeNameUUIDLength, DefaultFSType: c.DefaultFSType,
		StrictTopology: c.StrictTopology, ExtraMetadata: c.ExtraCreateMetadata, PublishReadOnly: c.ControllerPublishReadOnly,
	}
	if c.VolumeAttributesClass != nil {
		settings.AttributesClasses = *c.VolumeAttributesClass
		return settings, nil
	}
	return settings, loop.Persist(ctx, "Cannot discover the storage API", func() error {
		served, err := s.clients.unthrottled.Discovery().ServerResourcesForGroupVersion("storage.k8s.io/v1")
		settings.AttributesClasses = err == nil &&
			slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Kind == "VolumeAttributesClass" })
		return err
	})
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
	if n.reportChanged(); n.standalone != nil {
		n.standalone.Findings.Kick()
	}
}
