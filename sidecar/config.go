package sidecar

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// Config configures Run and RunCoordinator. Start from DefaultConfig: each field
// stands for the flag that it is named after, and docs/configuration.md describes those.
type Config struct {
	// API says how to reach the API server. Its rate limits are ignored for the ones below.
	API                                     *rest.Config
	KubeAPIQPS, CapacityQPS, CoordinatorQPS float32
	KubeAPIBurst, CapacityBurst             int
	// Namespace holds the capacity objects and, unless LeaseNamespace is set, the Leases.
	Namespace, LeaseNamespace string

	// NodeName, PodName and CSIAddress are for Run, and Driver for RunCoordinator.
	NodeName, PodName, CSIAddress string
	Driver                        string
	// StateDir is beside the CSI socket if it is empty.
	StateDir string

	Timeout time.Duration
	// ProbeInterval follows RescueGrace if it is zero.
	ProbeInterval                        time.Duration
	WorkerThreads                        int
	RetryIntervalStart, RetryIntervalMax time.Duration

	VolumeNamePrefix            string
	VolumeNameUUIDLength        int
	DefaultFSType               string
	StrictTopology              bool
	ExtraCreateMetadata         bool
	ControllerPublishReadOnly   bool
	PreventVolumeModeConversion bool
	// VolumeAttributesClass follows the API server's support if it is nil.
	VolumeAttributesClass       *bool
	CloningProtectionThreads    int
	SnapshotOrphanSweepInterval time.Duration

	EnableCapacity              bool
	CapacityForImmediateBinding bool
	CapacityPollInterval        time.Duration
	CapacityThreads             int
	CapacityOwnerRefLevel       int
	// MinFree is a size such as "10Gi", or a percentage such as "5%".
	MinFree string

	ImmediateBinding                      bool
	ImmediateBaseDelay, ImmediateMaxDelay time.Duration

	Coordinator, Routing bool
	HeartbeatInterval    time.Duration
	RescueGrace          time.Duration
	AuditInterval        time.Duration
	EnableResize         bool
	EnableModify         bool
	ExtraModifyMetadata  bool
	LostNodeGrace        time.Duration
	LostNodeMaxPercent   int

	// MoverBandwidth is a size for each second, such as "100Mi".
	MoverImage, MoverServiceAccount, MoverBandwidth string
	// MoverPod is JSON with the labels, annotations, priorityClassName and resources of the movers' pods.
	MoverPod     string
	MovesPerNode int

	// BlockerPod is like MoverPod.
	BlockerImage, BlockerServiceAccount, BlockerPod string
	// WebhookConfiguration names the ValidatingWebhookConfiguration that a coordinator on its own serves at WebhookAddress.
	WebhookConfiguration, WebhookAddress string

	HTTPEndpoint, MetricsPath string
	EnablePprof               bool
}

// DefaultConfig returns the defaults of the flags.
func DefaultConfig() Config {
	return Config{
		KubeAPIQPS: 20, KubeAPIBurst: 100, CapacityQPS: 1, CapacityBurst: 5, CoordinatorQPS: 200,

		CSIAddress:         "/run/csi/socket",
		Timeout:            10 * time.Second,
		WorkerThreads:      100,
		RetryIntervalStart: time.Second,
		RetryIntervalMax:   5 * time.Minute,

		VolumeNamePrefix:            "pvc",
		VolumeNameUUIDLength:        -1,
		PreventVolumeModeConversion: true,
		CloningProtectionThreads:    1,
		SnapshotOrphanSweepInterval: 5 * time.Minute,

		CapacityPollInterval:  time.Minute,
		CapacityThreads:       1,
		CapacityOwnerRefLevel: 1,

		ImmediateBinding:   true,
		ImmediateBaseDelay: 20 * time.Second,
		ImmediateMaxDelay:  time.Minute,

		Coordinator:        true,
		Routing:            true,
		HeartbeatInterval:  15 * time.Second,
		RescueGrace:        30 * time.Second,
		AuditInterval:      10 * time.Minute,
		LostNodeGrace:      15 * time.Minute,
		LostNodeMaxPercent: 20,
		MovesPerNode:       2,

		MetricsPath: "/metrics",
	}
}

func (c Config) leaseNamespace() string { return cmp.Or(c.LeaseNamespace, c.Namespace, "default") }

// probeInterval leaves time for two probes within the grace, so that one may go unanswered.
func (c Config) probeInterval() time.Duration {
	return cmp.Or(c.ProbeInterval, min(max(c.RescueGrace/3, 100*time.Millisecond), 10*time.Second))
}

// capacityNamespace falls back on the Leases' for a coordinator that was given only that.
func (c Config) capacityNamespace() string { return cmp.Or(c.Namespace, c.leaseNamespace()) }

// moverBandwidth returns bytes a second, or zero for no limit.
func (c Config) moverBandwidth() (int64, error) {
	size := strings.TrimSuffix(strings.TrimSpace(c.MoverBandwidth), "/s")
	limit, err := resource.ParseQuantity(cmp.Or(size, "0"))
	if err != nil || (!limit.IsZero() && limit.CmpInt64(1<<10) < 0) {
		return 0, errors.New("must be a size of at least 1Ki, such as 100Mi, or 0 for no limit")
	}
	return model.Bytes(&limit), nil
}
