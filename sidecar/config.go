package sidecar

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/capacity"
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
	MovesPerNode                                    int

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
	limit, err := resource.ParseQuantity(cmp.Or(strings.TrimSuffix(strings.TrimSpace(c.MoverBandwidth), "/s"), "0"))
	if err != nil || (!limit.IsZero() && limit.CmpInt64(1<<10) < 0) {
		return 0, errors.New("must be a size of at least 1Ki, such as 100Mi, or 0 for no limit")
	}
	return model.Bytes(&limit), nil
}

// checks collects every mistake in a Config, so that one run shows them all.
type checks struct{ errs []error }

func (k *checks) require(ok bool, format string, args ...any) {
	if !ok {
		k.errs = append(k.errs, fmt.Errorf(format, args...))
	}
}

func (k *checks) name(what, value string, faults func(string) []string) {
	found := faults(value)
	k.require(len(found) == 0, "%s is not valid: %s", what, strings.Join(found, "; "))
}

func positive[T int | float32 | time.Duration](k *checks, flag string, value T) {
	k.require(value > 0, "--%s is %v, but must be above zero", flag, value)
}

func (c Config) sharedChecks() *checks {
	k := &checks{}
	k.require(c.API != nil, "no API server is configured")
	k.name(fmt.Sprintf("the Leases' namespace %q", c.leaseNamespace()), c.leaseNamespace(), validation.IsDNS1123Label)
	k.name(fmt.Sprintf("NAMESPACE %q", c.capacityNamespace()), c.capacityNamespace(), validation.IsDNS1123Label)
	positive(k, "coordinator-api-qps", c.CoordinatorQPS)
	positive(k, "rescue-grace", c.RescueGrace)
	positive(k, "lost-node-grace", c.LostNodeGrace)
	positive(k, "cloning-protection-threads", c.CloningProtectionThreads)
	k.require(c.HeartbeatInterval >= time.Second, "--heartbeat-interval is %s, but must be at least 1s", c.HeartbeatInterval)
	k.require(c.SnapshotOrphanSweepInterval >= 0, "--snapshot-orphan-sweep-interval is %s, but must not be negative", c.SnapshotOrphanSweepInterval)
	k.require(c.LostNodeMaxPercent >= 0 && c.LostNodeMaxPercent <= 100, "--lost-node-max-percent is %d, but must be from 0 to 100", c.LostNodeMaxPercent)
	if c.MoverImage != "" {
		positive(k, "moves-per-node", c.MovesPerNode)
		k.require(!strings.ContainsFunc(c.MoverImage, unicode.IsSpace), "--mover-image is %q, but must have no spaces", c.MoverImage)
	}
	if c.MoverServiceAccount != "" {
		k.name(fmt.Sprintf("--mover-service-account %q", c.MoverServiceAccount), c.MoverServiceAccount, validation.IsDNS1123Subdomain)
	}
	_, err := c.moverBandwidth()
	k.require(err == nil, "--mover-bandwidth is %q, but %v", c.MoverBandwidth, err)
	k.require(strings.HasPrefix(c.MetricsPath, "/"), "--metrics-path is %q, but must start with /", c.MetricsPath)
	return k
}

func (c Config) validateCoordinator() error {
	k := c.sharedChecks()
	if k.require(c.Driver != "", "--driver must name the CSI driver"); c.Driver != "" {
		k.name(fmt.Sprintf("--driver %q", c.Driver), c.Driver, driverNameFaults)
	}
	return errors.Join(k.errs...)
}

func (c Config) validateSidecar() error {
	k := c.sharedChecks()
	if k.require(c.NodeName != "", "the NODE_NAME environment variable must be set"); c.NodeName != "" {
		k.name(fmt.Sprintf("NODE_NAME %q", c.NodeName), c.NodeName, validation.IsDNS1123Subdomain)
	}
	k.require(c.CSIAddress != "", "--csi-address must not be empty")
	// As in client-go, zero means its default rate and a negative one no limit.
	k.require(c.KubeAPIBurst >= 0 && c.CapacityBurst >= 0, "--kube-api-burst and --kube-api-capacity-burst must not be negative")
	positive(k, "timeout", c.Timeout)
	positive(k, "worker-threads", c.WorkerThreads)
	positive(k, "retry-interval-start", c.RetryIntervalStart)
	positive(k, "retry-interval-max", c.RetryIntervalMax)
	positive(k, "capacity-poll-interval", c.CapacityPollInterval)
	positive(k, "capacity-threads", c.CapacityThreads)
	k.require(c.ProbeInterval >= 0, "--probe-interval is %s, but must not be negative", c.ProbeInterval)
	_, err := capacity.ParseReserve(c.MinFree)
	k.require(err == nil, "--min-free is %q, but %v", c.MinFree, err)
	k.require(c.AuditInterval >= 0, "--audit-interval is %s, but must not be negative", c.AuditInterval)
	k.require(c.ImmediateBaseDelay >= 0 && c.ImmediateMaxDelay >= 0, "--node-deployment-base-delay and --node-deployment-max-delay must not be negative")

	k.name(fmt.Sprintf("--volume-name-prefix %q", c.VolumeNamePrefix), c.VolumeNamePrefix+"-0", validation.IsDNS1123Subdomain)
	k.require(len(c.VolumeNamePrefix) <= 200, "--volume-name-prefix has %d characters, but may have at most 200", len(c.VolumeNamePrefix))
	k.require(c.VolumeNameUUIDLength == -1 || (c.VolumeNameUUIDLength >= 1 && c.VolumeNameUUIDLength <= 32),
		"--volume-name-uuid-length is %d, but must be -1, or from 1 to 32", c.VolumeNameUUIDLength)
	if c.EnableCapacity {
		k.require(c.Namespace != "", "--enable-capacity needs the NAMESPACE environment variable")
		k.require(c.PodName != "" || c.CapacityOwnerRefLevel < 0, "--enable-capacity needs the POD_NAME environment variable, or --capacity-ownerref-level=-1")
	}
	return errors.Join(k.errs...)
}

// driverNameFaults checks a name that goes into labels, Lease names and a path.
func driverNameFaults(name string) []string {
	return append(validation.IsDNS1123Subdomain(strings.ToLower(name)), validation.IsValidLabelValue(name)...)
}
