package sidecar

import (
	"context"
	"errors"
	"fmt"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/capacity"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/readiness"
)

// A room is all that a node tells the scheduler about its space. publisher and
// marker are nil if their feature is off.
type room struct {
	*capacity.Meter
	publisher *capacity.Publisher
	marker    *readiness.Marker
}

func (n *node) addRoom(ctx context.Context) error {
	c, r := n.config, &room{}
	n.room = r
	publish := n.grant.Allows(rbac.PublishCapacity)
	if publish && !n.driver.Can.Capacity {
		n.problem(ctx, "--enable-capacity has no effect: the driver lacks the GET_CAPACITY capability")
		publish = false
	}
	reserve, err := capacity.ParseReserve(c.MinFree)
	if err != nil {
		return err
	}
	r.Meter = capacity.NewMeter(capacity.MeterOptions{
		Local: n.local, Reserve: reserve, Poll: c.CapacityPollInterval, Workers: c.CapacityThreads, Grace: c.RescueGrace,
		ForLate: publish, ForImmediate: publish && c.CapacityForImmediateBinding,
	})
	n.add("meter", r.Run)
	if publish {
		if err := n.addPublisher(ctx); err != nil {
			return err
		}
	}
	if n.grant.Allows(rbac.LabelNodes) {
		n.addMarker()
	}
	return nil
}

func (n *node) addMarker() {
	r := n.room
	r.marker = readiness.New(readiness.Options{
		Local: n.local, Nodes: n.clients.vital.CoreV1().Nodes(), HasRoom: r.HasRoom,
		Advertised: func() bool { return r.publisher == nil || r.publisher.Complete() },
	})
	r.OnReading(func(string, bool) { r.marker.Changed() })
	if r.publisher != nil {
		r.publisher.Objects.OnEach(func(*storagev1.CSIStorageCapacity) { r.marker.Changed() })
	}
	n.caches = append(n.caches, r.marker.Registration)
	n.add("readiness", r.marker.Run)
}

func (n *node) addPublisher(ctx context.Context) error {
	c := n.config
	owners, err := n.capacityOwners(ctx)
	if err != nil {
		return err
	}
	n.room.publisher = capacity.NewPublisher(capacity.PublisherOptions{
		Local: n.local, Meter: n.room.Meter, Owners: owners,
		API:     n.clients.capacity.StorageV1().CSIStorageCapacities(c.Namespace),
		Watch:   n.clients.watch.StorageV1().CSIStorageCapacities(c.Namespace),
		Workers: c.CapacityThreads, RetryStart: c.RetryIntervalStart, RetryMax: min(c.RetryIntervalMax, 5*time.Second),
	})
	n.room.publisher.Gauges().Register(n.registry)
	n.caches = append(n.caches, n.room.publisher.Objects)
	n.add("capacity", n.room.publisher.Run)
	return nil
}

// capacityOwners does without an owner that cannot be had: the coordinator
// withdraws the objects of a node that is gone in any case.
func (n *node) capacityOwners(ctx context.Context) (owners []metav1.OwnerReference, err error) {
	c := n.config
	err = persist(ctx, "Cannot look up the owner for capacity objects", func() (err error) {
		owners, err = capacity.FindOwners(ctx, n.clients.metadata, c.Namespace, c.PodName, c.CapacityOwnerRefLevel)
		if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || errors.Is(err, capacity.ErrNoOwner) {
			n.problem(ctx, fmt.Sprintf("capacity objects get no owner: %v", err))
			return nil
		}
		return err
	})
	return owners, err
}

func (s *stint) problem(ctx context.Context, problem string) {
	klog.FromContext(ctx).Info("The set-up needs attention", "problem", problem)
	s.problems = append(s.problems, problem)
}

// Refused lowers a class's figure, and announces that before it returns.
func (r *room) Refused(ctx context.Context, class string, size int64, again bool) {
	r.Meter.Refused(ctx, class, size, again)
	r.announce(ctx, class)
}

// Withdraw brings every class up to date before it returns.
func (r *room) Withdraw(ctx context.Context) {
	for _, class := range r.Local.OwnClasses() {
		r.Measure(ctx, class.Name)
		r.announce(ctx, class.Name)
	}
}

// announce only logs a failure: the loops will try again, and a claim is
// better off released than held for that.
func (r *room) announce(ctx context.Context, class string) {
	var err error
	if r.publisher != nil {
		err = r.publisher.Publish(ctx, class)
	}
	if r.marker != nil {
		err = errors.Join(err, r.marker.Mark(ctx))
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot announce the node's room, will retry", "class", class)
	}
}
