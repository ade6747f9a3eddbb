package sidecar

import (
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/capacity"
)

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
	k.require(c.SnapshotOrphanSweepInterval >= 0,
		"--snapshot-orphan-sweep-interval is %s, but must not be negative", c.SnapshotOrphanSweepInterval)
	k.require(c.LostNodeMaxPercent >= 0 && c.LostNodeMaxPercent <= 100,
		"--lost-node-max-percent is %d, but must be from 0 to 100", c.LostNodeMaxPercent)
	if c.MoverImage != "" {
		positive(k, "moves-per-node", c.MovesPerNode)
		k.require(!strings.ContainsFunc(c.MoverImage, unicode.IsSpace), "--mover-image is %q, but must have no spaces", c.MoverImage)
	}
	if c.MoverServiceAccount != "" {
		k.name(fmt.Sprintf("--mover-service-account %q", c.MoverServiceAccount), c.MoverServiceAccount, validation.IsDNS1123Subdomain)
	}
	k.require(!strings.ContainsFunc(c.BlockerImage, unicode.IsSpace), "--blocker-image is %q, but must have no spaces", c.BlockerImage)
	if c.BlockerServiceAccount != "" {
		k.name(fmt.Sprintf("--blocker-service-account %q", c.BlockerServiceAccount), c.BlockerServiceAccount, validation.IsDNS1123Subdomain)
	}
	if c.WebhookConfiguration != "" {
		k.name(fmt.Sprintf("--webhook-configuration %q", c.WebhookConfiguration), c.WebhookConfiguration, validation.IsDNS1123Subdomain)
		k.require(c.BlockerImage != "", "--webhook-configuration needs --blocker-image")
	}
	_, err := model.ParsePodSettings(c.BlockerPod)
	k.require(err == nil, "--blocker-pod is not valid: %v", err)
	_, err = model.ParsePodSettings(c.MoverPod)
	k.require(err == nil, "--mover-pod is not valid: %v", err)
	_, err = c.moverBandwidth()
	k.require(err == nil, "--mover-bandwidth is %q, but %v", c.MoverBandwidth, err)
	k.require(strings.HasPrefix(c.MetricsPath, "/"), "--metrics-path is %q, but must start with /", c.MetricsPath)
	if c.HTTPEndpoint != "" {
		err := checkMetricsPath(c)
		k.require(err == nil, "--metrics-path is %q, but %v", c.MetricsPath, err)
	}
	return k
}

func (c Config) validateCoordinator() error {
	k := c.sharedChecks()
	k.require(c.Driver != "", "--driver must name the CSI driver")
	if c.Driver != "" {
		k.name(fmt.Sprintf("--driver %q", c.Driver), c.Driver, driverNameFaults)
	}
	return errors.Join(k.errs...)
}

func (c Config) validateSidecar() error {
	k := c.sharedChecks()
	k.require(c.NodeName != "", "the NODE_NAME environment variable must be set")
	if c.NodeName != "" {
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
	k.require(c.ImmediateBaseDelay >= 0 && c.ImmediateMaxDelay >= 0,
		"--node-deployment-base-delay and --node-deployment-max-delay must not be negative")

	k.name(fmt.Sprintf("--volume-name-prefix %q", c.VolumeNamePrefix), c.VolumeNamePrefix+"-0", validation.IsDNS1123Subdomain)
	k.require(len(c.VolumeNamePrefix) <= 200, "--volume-name-prefix has %d characters, but may have at most 200", len(c.VolumeNamePrefix))
	k.require(c.VolumeNameUUIDLength == -1 || (c.VolumeNameUUIDLength >= 1 && c.VolumeNameUUIDLength <= 32),
		"--volume-name-uuid-length is %d, but must be -1, or from 1 to 32", c.VolumeNameUUIDLength)
	if c.EnableCapacity {
		k.require(c.Namespace != "", "--enable-capacity needs the NAMESPACE environment variable")
		k.require(c.PodName != "" || c.CapacityOwnerRefLevel < 0,
			"--enable-capacity needs the POD_NAME environment variable, or --capacity-ownerref-level=-1")
	}
	return errors.Join(k.errs...)
}

// driverNameFaults checks a name that goes into labels, Lease names and a path.
func driverNameFaults(name string) []string {
	return append(validation.IsDNS1123Subdomain(strings.ToLower(name)), validation.IsValidLabelValue(name)...)
}
