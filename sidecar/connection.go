package sidecar

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/driver"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// A startOver is a change in what the sidecar's features were built from.
type startOver string

func (s startOver) Error() string { return string(s) }

// A process is what a sidecar or a coordinator keeps when it starts over.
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

func (s *connection) unrouted() bool { return !s.routed }

// wantsRouting reports whether the flags and RBAC allow for a coordinator. With --coordinator=false, the user has promised one.
func (s *connection) wantsRouting() bool {
	if !s.config.Routing || !s.grant.Allows(rbac.Heartbeat) {
		return false
	}
	return !s.config.Coordinator || s.grant.Allows(rbac.Coordinate)
}

func (s *connection) problem(ctx context.Context, problem string) {
	klog.FromContext(ctx).Info("The set-up needs attention", "problem", problem)
	s.problems = append(s.problems, problem)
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
	err := loop.Persist(ctx, "Cannot discover the storage API", func() (err error) {
		settings.AttributesClasses, err = s.servesAttributesClasses()
		return err
	})
	return settings, err
}

func (s *connection) servesAttributesClasses() (bool, error) {
	served, err := s.clients.unthrottled.Discovery().ServerResourcesForGroupVersion("storage.k8s.io/v1")
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Kind == "VolumeAttributesClass" }), nil
}
