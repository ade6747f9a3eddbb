package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	_ "k8s.io/component-base/logs/json/register" // For --logging-format=json.
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar"
)

// options are a daemon's flags.
type options struct {
	sidecar.Config
	kubeconfig, master string
	metricsAddress     string
	nodeDeployment     bool
	gates              featuregate.MutableVersionedFeatureGate
	logging            *logsapi.LoggingConfiguration
}

func newOptions() *options {
	return &options{Config: sidecar.DefaultConfig(), nodeDeployment: true, gates: newGates(), logging: logsapi.NewLoggingConfiguration()}
}

// complete sets up logging, and adds the environment to the parsed flags.
func (o *options) complete(flags *pflag.FlagSet) (c sidecar.Config, err error) {
	loggingErr := logsapi.ValidateAndApply(o.logging, o.gates)
	if err := errors.Join(o.refusals(), loggingErr); err != nil {
		return c, err
	}
	if o.HTTPEndpoint != "" && o.metricsAddress != "" {
		return c, errors.New("--http-endpoint and --metrics-address are two names for one thing; give only one")
	}
	klog.InfoS("Starting csi-node-provisioner", "version", buildVersion())
	o.notice(flags)

	c = o.Config
	c.HTTPEndpoint = cmp.Or(o.HTTPEndpoint, o.metricsAddress)
	if o.gates.ExplicitlySet(gateAttributesClass) {
		c.VolumeAttributesClass = new(o.gates.Enabled(gateAttributesClass))
	}
	c.NodeName = os.Getenv("NODE_NAME")
	c.PodName = os.Getenv("POD_NAME")
	c.Namespace = os.Getenv("NAMESPACE")
	c.LeaseNamespace = cmp.Or(c.LeaseNamespace, os.Getenv("POD_NAMESPACE"), c.Namespace, podNamespace())
	c.API, err = o.restConfig()
	return c, err
}

// restConfig never reads ~/.kube/config: a daemon must not act on whichever cluster its user last looked at.
func (o *options) restConfig() (*rest.Config, error) {
	rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: cmp.Or(os.Getenv("KUBECONFIG"), o.kubeconfig)}
	overrides := &clientcmd.ConfigOverrides{}
	overrides.ClusterInfo.Server = o.master
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		err = errors.New("this is not a pod with a service account token, so give --kubeconfig")
	}
	if err != nil {
		return nil, fmt.Errorf("find the API server: %w", err)
	}
	config.UserAgent = "csi-node-provisioner/" + buildVersion()
	return config, nil
}

// podNamespace returns "" outside a pod. It reads no kubeconfig, whose context has no say in where the Leases are.
func podNamespace() string {
	inCluster := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(&clientcmd.ClientConfigLoadingRules{}, &clientcmd.ConfigOverrides{})
	namespace, _, _ := inCluster.Namespace()
	return namespace
}
