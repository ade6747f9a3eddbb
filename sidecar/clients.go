package sidecar

import (
	"cmp"
	"fmt"
	"net/http"
	"time"

	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/apiconn"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
)

// requestTimeout keeps a lost reply from holding a volume's lock for good.
const requestTimeout = 15 * time.Second

// clients share one connection. Each kind of work has its own rate limit, so
// that a burst of claims can delay neither a heartbeat nor a withdrawal.
type clients struct {
	*apiconn.Connection
	// watch has no time limit, and unthrottled no rate limit.
	watch, unthrottled kubernetes.Interface
	// leases has no rate limit either, and reconnects when a request times out.
	leases kubernetes.Interface
	// api provisions, and coordinator coordinates.
	api, coordinator             kubernetes.Interface
	events, capacity, moves      kubernetes.Interface
	snapshots, snapshotWatch     snapshotclient.SnapshotV1Interface
	volumeMoves, volumeMoveWatch v1alpha1.Client
	metadata                     metadata.Interface
}

// noLimit is client-go's rate for a client that is not throttled.
const noLimit = -1

func newClients(c Config) (*clients, error) {
	shared, err := apiconn.New(c.API)
	if err != nil {
		return nil, fmt.Errorf("configure the API client: %w", err)
	}
	endless := &http.Client{Transport: shared}
	timed := &http.Client{Transport: shared, Timeout: requestTimeout}
	reconnecting := &http.Client{Transport: shared.Reconnecting(), Timeout: requestTimeout}

	b := &clientBuilder{base: c.API}
	all := &clients{
		Connection:      shared,
		watch:           b.kubernetes(endless, noLimit, 0),
		leases:          b.kubernetes(reconnecting, noLimit, 0),
		unthrottled:     b.kubernetes(timed, noLimit, 0),
		api:             b.kubernetes(timed, c.KubeAPIQPS, c.KubeAPIBurst),
		coordinator:     b.kubernetes(timed, c.CoordinatorQPS, 2*int(c.CoordinatorQPS)),
		moves:           b.kubernetes(timed, c.CoordinatorQPS/2, int(c.CoordinatorQPS)),
		events:          b.kubernetes(timed, c.KubeAPIQPS, c.KubeAPIBurst),
		capacity:        b.kubernetes(timed, c.CapacityQPS, c.CapacityBurst),
		snapshots:       build(b, snapshotclient.NewForConfigAndClient, b.limited(c.KubeAPIQPS, c.KubeAPIBurst), timed),
		snapshotWatch:   build(b, snapshotclient.NewForConfigAndClient, b.limited(noLimit, 0), endless),
		volumeMoves:     build(b, v1alpha1.NewClient, b.limited(c.CoordinatorQPS/2, int(c.CoordinatorQPS)), timed),
		volumeMoveWatch: build(b, v1alpha1.NewClient, b.limited(noLimit, 0), endless),
		metadata:        build(b, metadata.NewForConfigAndClient, c.API, timed),
	}
	if b.err != nil {
		return nil, fmt.Errorf("configure the API client: %w", b.err)
	}
	return all, nil
}

// A clientBuilder makes clients from one configuration, and keeps the first error.
type clientBuilder struct {
	base *rest.Config
	err  error
}

func (b *clientBuilder) limited(qps float32, burst int) *rest.Config {
	config := rest.CopyConfig(b.base)
	config.QPS = qps
	config.Burst = cmp.Or(burst, rest.DefaultBurst)
	return config
}

func (b *clientBuilder) kubernetes(via *http.Client, qps float32, burst int) kubernetes.Interface {
	config := b.limited(qps, burst)
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	return build(b, kubernetes.NewForConfigAndClient, config, via)
}

func build[T any](b *clientBuilder, newClient func(*rest.Config, *http.Client) (T, error), config *rest.Config, via *http.Client) T {
	built, err := newClient(config, via)
	b.err = cmp.Or(b.err, err)
	return built
}

func (c *clients) sources(api kubernetes.Interface) datasource.Client {
	return datasource.Client{Core: api.CoreV1(), Snapshots: c.snapshots}
}

func (c *clients) reviewer(config Config, essential *rbac.Feature, optional ...*rbac.Feature) *rbac.Reviewer {
	namespace := func(f *rbac.Feature) string {
		if f == rbac.PublishCapacity || f == rbac.WithdrawCapacity {
			return config.capacityNamespace()
		}
		return config.leaseNamespace()
	}
	return &rbac.Reviewer{
		API: c.unthrottled.AuthorizationV1(), Namespace: namespace, Forbidden: c.Forbidden,
		Essential: essential, Optional: optional, HasMoveAPI: c.hasMoveAPI,
	}
}

func (c *clients) hasMoveAPI() (bool, error) {
	_, err := c.unthrottled.Discovery().ServerResourcesForGroupVersion(v1alpha1.Resource.GroupVersion().String())
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return err == nil, err
}
