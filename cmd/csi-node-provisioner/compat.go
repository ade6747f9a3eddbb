package main

import (
	"errors"
	"os"
	"slices"
	"time"

	"github.com/spf13/pflag"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"
)

// obsolete marks, in a flag's annotations, one that is accepted so that old
// manifests run. Its usage text says why it has no effect.
const obsolete = "obsolete"

func addObsoleteFlags(flags *pflag.FlagSet) {
	const (
		election = "every sidecar serves its own node, and the coordinator's election follows --heartbeat-interval"
		logging  = "logs always go to standard error"
	)
	f := pflag.NewFlagSet(obsolete, pflag.ContinueOnError)
	f.Bool("leader-election", false, election)
	f.String("leader-election-labels", "", election)
	f.Duration("leader-election-lease-duration", 15*time.Second, election)
	f.Duration("leader-election-renew-deadline", 10*time.Second, election)
	f.Duration("leader-election-retry-period", 5*time.Second, election)
	f.Bool("immediate-topology", true, "a volume is only ever created for a selected node")
	f.Bool("automaxprocs", false, "the sidecar runs on one core unless GOMAXPROCS is set")
	f.Bool("logtostderr", true, logging)
	f.Bool("alsologtostderr", false, logging)
	f.String("stderrthreshold", "", logging)
	f.VisitAll(func(flag *pflag.Flag) {
		flag.Hidden = true
		flag.Annotations = map[string][]string{obsolete: nil}
	})
	flags.AddFlagSet(f)
}

// external-provisioner's feature gates.
const (
	gateTopology          featuregate.Feature = "Topology"
	gateAttributesClass   featuregate.Feature = "VolumeAttributesClass"
	gateCrossNamespace    featuregate.Feature = "CrossNamespaceVolumeDataSource"
	gateReleaseLeadership featuregate.Feature = "ReleaseLeaderElectionOnExit"
	gateHonorReclaim      featuregate.Feature = "HonorPVReclaimPolicy"
)

func newGates() featuregate.MutableVersionedFeatureGate {
	gates := featuregate.NewFeatureGate()
	// None is GA here, as setting such a gate is reported as a mistake.
	utilruntime.Must(gates.Add(map[featuregate.Feature]featuregate.FeatureSpec{
		gateTopology:          {Default: true, PreRelease: featuregate.Beta},
		gateAttributesClass:   {Default: true, PreRelease: featuregate.Beta},
		gateHonorReclaim:      {Default: true, PreRelease: featuregate.Beta},
		gateCrossNamespace:    {PreRelease: featuregate.Alpha},
		gateReleaseLeadership: {PreRelease: featuregate.Alpha},
	}))
	utilruntime.Must(logsapi.AddFeatureGates(gates))
	return gates
}

// refusals names what was asked for that external-provisioner has and we lack.
func (o *options) refusals() (errs error) {
	if !o.nodeDeployment {
		errs = errors.New("--node-deployment=false is not supported: use external-provisioner for storage that is not local to a node")
	}
	if o.gates.Enabled(gateCrossNamespace) {
		errs = errors.Join(errs, errors.New("the feature gate CrossNamespaceVolumeDataSource is not supported"))
	}
	if o.gates.ExplicitlySet(gateTopology) && !o.gates.Enabled(gateTopology) {
		errs = errors.Join(errs, errors.New("the feature gate Topology=false is not supported: a local volume needs its node affinity"))
	}
	return errs
}

// prerequisites gives, for a flag that only adjusts a feature, the flags that turn the feature on.
var prerequisites = map[string][]string{
	"mover-service-account":          {"mover-image"},
	"mover-bandwidth":                {"mover-image"},
	"moves-per-node":                 {"mover-image"},
	"blocker-service-account":        {"blocker-image"},
	"blocker-pod":                    {"blocker-image"},
	"webhook-address":                {"webhook-configuration"},
	"extra-modify-metadata":          {"enable-modify"},
	"capacity-for-immediate-binding": {"enable-capacity"},
	"capacity-ownerref-level":        {"enable-capacity"},
	"metrics-path":                   {"http-endpoint", "metrics-address"},
	"enable-pprof":                   {"http-endpoint", "metrics-address"},
}

// whyIdle says why a flag that was given has no effect, or returns "".
func whyIdle(flags *pflag.FlagSet, flag *pflag.Flag) string {
	isOn := func(name string) bool { return flags.Lookup(name).Value.String() != flags.Lookup(name).DefValue }
	_, isObsolete := flag.Annotations[obsolete]
	needed := prerequisites[flag.Name]
	switch {
	case isObsolete:
		return flag.Usage
	case needed != nil && !slices.ContainsFunc(needed, isOn):
		return "it needs --" + needed[0]
	case flag.Name == "kubeconfig" && os.Getenv("KUBECONFIG") != "":
		return "the KUBECONFIG environment variable overrides it"
	}
	return ""
}

// notice logs one line for each flag or gate that was given and has no effect.
func (o *options) notice(flags *pflag.FlagSet) {
	flags.Visit(func(flag *pflag.Flag) {
		if why := whyIdle(flags, flag); why != "" {
			klog.InfoS("A flag has no effect and can be removed", "flag", "--"+flag.Name, "why", why)
		}
	})
	for _, gate := range []featuregate.Feature{gateHonorReclaim, gateReleaseLeadership} {
		if o.gates.ExplicitlySet(gate) {
			klog.InfoS("A feature gate has no effect and can be removed", "gate", gate, "why", "it is always on")
		}
	}
}
