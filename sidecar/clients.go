package sidecar

import (
	"cmp"
	"fmt"
	"net/http"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/apiconn"

	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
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
	api, coordinator         kubernetes.Interface
	events, capacity, moves  kubernetes.Interface
	snapshots, snapshotWatch snapshotclient.SnapshotV1Interface
	metadata                 metadata.Interface
}

func newClients(c Config) (*clients, error) {
	base := rest.CopyConfig(c.API)
	base.Timeout, base.RateLimiter = 0, nil
	shared, err := apiconn.New(base)
	if err != nil {
		return nil, fmt.Errorf("configure the API client: %w", err)
	}
	endless, timed := &http.Client{Transport: shared}, &http.Client{Transport: shared, Timeout: requestTimeout}
	limited := func(qps float32, burst int) *rest.Config {
		config := rest.CopyConfig(base)
		config.QPS, config.Burst = qps, cmp.Or(burst, rest.DefaultBurst)
		return config
	}
	build := func(client *http.Client, qps float32, burst int) (set kubernetes.Interface) {
		config := limited(qps, burst)
		config.ContentType = runtime.ContentTypeProtobuf
		config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
		if err == nil {
			set, err = kubernetes.NewForConfigAndClient(config, client)
		}
		return set
	}
	all := &clients{
		Connection:  shared,
		watch:       build(endless, -1, 0),
		leases:      build(&http.Client{Transport: shared.Reconnecting(), Timeout: requestTimeout}, -1, 0),
		unthrottled: build(timed, -1, 0),
		api:         build(timed, c.KubeAPIQPS, c.KubeAPIBurst),
		coordinator: build(timed, c.CoordinatorQPS, 2*int(c.CoordinatorQPS)),
		moves:       build(timed, c.CoordinatorQPS/2, int(c.CoordinatorQPS)),
		events:      build(timed, c.KubeAPIQPS, c.KubeAPIBurst),
		capacity:    build(timed, c.CapacityQPS, c.CapacityBurst),
	}
	if err == nil {
		all.snapshots, err = snapshotclient.NewForConfigAndClient(limited(c.KubeAPIQPS, c.KubeAPIBurst), timed)
	}
	if err == nil {
		all.snapshotWatch, err = snapshotclient.NewForConfigAndClient(limited(-1, 0), endless)
	}
	if err == nil {
		all.metadata, err = metadata.NewForConfigAndClient(base, timed)
	}
	if err != nil {
		return nil, fmt.Errorf("configure the API client: %w", err)
	}
	return all, nil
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
	return &rbac.Reviewer{API: c.unthrottled.AuthorizationV1(), Namespace: namespace, Essential: essential, Optional: optional, Forbidden: c.Forbidden}
}
