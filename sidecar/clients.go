package sidecar

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
)

// requestTimeout keeps a lost reply from holding a volume's lock for good.
const requestTimeout = 15 * time.Second

// clients share one connection. Each kind of work has its own rate limit, so
// that a burst of claims can delay neither a heartbeat nor a withdrawal.
type clients struct {
	// watch has no time limit, and unthrottled no rate limit.
	watch, unthrottled kubernetes.Interface
	// api provisions, and coordinator coordinates.
	api, coordinator kubernetes.Interface
	events, capacity kubernetes.Interface
	snapshots        snapshotclient.SnapshotV1Interface
	metadata         metadata.Interface
}

func newClients(c Config) (*clients, error) {
	base := rest.CopyConfig(c.API)
	base.Timeout, base.RateLimiter = 0, nil
	endless, err := rest.HTTPClientFor(base)
	if err != nil {
		return nil, fmt.Errorf("configure the API client: %w", err)
	}
	timed := &http.Client{Transport: endless.Transport, Timeout: requestTimeout}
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
		watch:       build(endless, -1, 0),
		unthrottled: build(timed, -1, 0),
		api:         build(timed, c.KubeAPIQPS, c.KubeAPIBurst),
		coordinator: build(timed, c.CoordinatorQPS, 2*int(c.CoordinatorQPS)),
		events:      build(timed, c.KubeAPIQPS, c.KubeAPIBurst),
		capacity:    build(timed, c.CapacityQPS, c.CapacityBurst),
	}
	if err == nil {
		all.snapshots, err = snapshotclient.NewForConfigAndClient(limited(c.KubeAPIQPS, c.KubeAPIBurst), timed)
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

// review finds out which features are allowed. It waits for the API server, and
// for the essential feature: roles are often applied along with their pods.
func (c *clients) review(ctx context.Context, config Config, essential *rbac.Feature, optional ...*rbac.Feature) (grant rbac.Grant, err error) {
	namespace := func(f *rbac.Feature) string {
		if f == rbac.PublishCapacity || f == rbac.WithdrawCapacity {
			return config.capacityNamespace()
		}
		return config.leaseNamespace()
	}
	err = persist(ctx, "Cannot start yet", func() error {
		grant, err = rbac.Review(ctx, c.unthrottled.AuthorizationV1(), namespace, append([]*rbac.Feature{essential}, optional...)...)
		if err == nil && !grant.Allows(essential) {
			return errors.New(grant.Lack(essential))
		}
		return err
	})
	for _, lack := range grant.Lacking() {
		klog.FromContext(ctx).Info("A permission is missing; restart after granting it", "effect", lack)
	}
	return grant, err
}

// persist repeats try until it succeeds or ctx ends.
func persist(ctx context.Context, complaint string, try func() error) error {
	for wait := 250 * time.Millisecond; ; wait = min(2*wait, 4*time.Second) {
		err := try()
		if err == nil {
			return nil
		}
		if ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, complaint)
		}
		if !loop.Pause(ctx, wait) {
			return ctx.Err()
		}
	}
}
