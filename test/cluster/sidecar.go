package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// ErrNoMetric means that a sidecar exports no series that matches.
var ErrNoMetric = errors.New("no such metric")

// SidecarOptions says how to run a sidecar. Node and Socket are required.
type SidecarOptions struct {
	// Binary is ours by default. external-provisioner takes the same flags.
	Binary string
	Node   string
	Socket string
	// Kubeconfig is the administrator's by default.
	Kubeconfig string
	// Namespace is "default" by default.
	Namespace string
	// Pod names an existing pod for the sidecar to take as its own. Without
	// one, POD_NAME is unset and capacity objects have no owner.
	Pod string
	// HTTP serves --http-endpoint on a free port, for Get and Metric.
	HTTP bool
	// Args and Env follow the defaults, and so override them. The default
	// flags include --node-deployment and --enable-capacity.
	Args, Env []string
}

// Sidecar is a provisioner running as a process.
type Sidecar struct {
	*Process
	// Address is the host:port of --http-endpoint, if it has one.
	Address string
}

// StartSidecar starts a sidecar, and does not wait for it to become ready.
func (c *Cluster) StartSidecar(ctx context.Context, options SidecarOptions) (_ *Sidecar, err error) {
	if options.Binary == "" {
		if options.Binary, err = Build(ctx, SidecarPackage); err != nil {
			return nil, err
		}
	}
	options.Kubeconfig = cmp.Or(options.Kubeconfig, c.Kubeconfig)
	s := &Sidecar{}
	if options.HTTP {
		if s.Address, err = c.FreeAddress(); err != nil {
			return nil, err
		}
	}
	if s.Process, err = c.StartProcess("sidecar-"+options.Node, options.command(s.Address)); err != nil {
		return nil, err
	}
	return s, nil
}

func (o SidecarOptions) command(httpAddress string) Command {
	namespace := cmp.Or(o.Namespace, metav1.NamespaceDefault)
	env := []string{"NODE_NAME=" + o.Node, "NAMESPACE=" + namespace, "POD_NAMESPACE=" + namespace}
	args := []string{"--csi-address=" + o.Socket, "--kubeconfig=" + o.Kubeconfig, "--node-deployment", "--enable-capacity"}
	if o.Pod == "" {
		args = append(args, "--capacity-ownerref-level=-1")
	} else {
		env = append(env, "POD_NAME="+o.Pod)
	}
	if httpAddress != "" {
		args = append(args, "--http-endpoint="+httpAddress)
	}
	return Command{Path: o.Binary, Args: append(args, o.Args...), Env: append(env, o.Env...)}
}

// Get fetches a path such as /readyz. A status other than 200 is an error,
// which comes with the body.
func (s *Sidecar) Get(ctx context.Context, path string) (body string, err error) {
	if s.Address == "" {
		return "", errors.New("the sidecar was started without HTTP")
	}
	var text strings.Builder
	err = download(ctx, http.DefaultClient, "http://"+s.Address+path, &text)
	return text.String(), err
}

// Metric sums the series of a metric that have all the given labels, or returns
// [ErrNoMetric]. A histogram, named without a suffix, counts its observations.
func (s *Sidecar) Metric(ctx context.Context, name string, match map[string]string) (float64, error) {
	text, err := s.Get(ctx, "/metrics")
	if err != nil {
		return 0, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(text))
	if err != nil {
		return 0, fmt.Errorf("parse metrics: %w", err)
	}
	sum, err := 0.0, fmt.Errorf("%w: %s%v", ErrNoMetric, name, match)
	for _, series := range families[name].GetMetric() {
		if labels.SelectorFromValidatedSet(match).Matches(labelsOf(series)) {
			sum, err = sum+valueOf(series), nil
		}
	}
	return sum, err
}

func labelsOf(series *dto.Metric) labels.Set {
	set := labels.Set{}
	for _, pair := range series.GetLabel() {
		set[pair.GetName()] = pair.GetValue()
	}
	return set
}

// valueOf relies on a series having one type, and the others reading as zero.
func valueOf(series *dto.Metric) float64 {
	return series.GetCounter().GetValue() + series.GetGauge().GetValue() + series.GetUntyped().GetValue() +
		float64(series.GetHistogram().GetSampleCount()+series.GetSummary().GetSampleCount())
}
