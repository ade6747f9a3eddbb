package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	_ "k8s.io/component-base/logs/json/register" // For --logging-format=json.
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar"
)

const podNamespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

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
	if err := errors.Join(o.refusals(), logsapi.ValidateAndApply(o.logging, o.gates)); err != nil {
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
	c.NodeName, c.PodName, c.Namespace = os.Getenv("NODE_NAME"), os.Getenv("POD_NAME"), os.Getenv("NAMESPACE")
	podNamespace, _ := os.ReadFile(podNamespaceFile) // There is none outside a pod.
	c.LeaseNamespace = cmp.Or(c.LeaseNamespace, os.Getenv("POD_NAMESPACE"), c.Namespace, strings.TrimSpace(string(podNamespace)))
	c.API, err = o.restConfig()
	return c, err
}

func (o *options) restConfig() (config *rest.Config, err error) {
	if kubeconfig := cmp.Or(os.Getenv("KUBECONFIG"), o.kubeconfig); kubeconfig != "" || o.master != "" {
		config, err = clientcmd.BuildConfigFromFlags(o.master, kubeconfig)
	} else if config, err = rest.InClusterConfig(); errors.Is(err, rest.ErrNotInCluster) {
		err = errors.New("this is not a pod, so give --kubeconfig")
	}
	if err != nil {
		return nil, fmt.Errorf("find the API server: %w", err)
	}
	config.UserAgent = "csi-node-provisioner/" + buildVersion()
	return config, nil
}
