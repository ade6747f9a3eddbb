// Package lease keeps the project's Leases: a heartbeat per node, the coordinator's and
// the standby's. No single clock is trusted: silence is timed by whoever observes it.
package lease

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// missedBeats is how many intervals a sidecar may be silent and still count as alive.
	missedBeats = 3
	maxReport   = 250 << 10
)

// HeartbeatOptions are a Heartbeat's dependencies.
type HeartbeatOptions struct {
	Leases   typed.LeaseInterface
	Driver   string
	Interval time.Duration
	// Node returns the sidecar's Node, or nil while there is none.
	Node   func() *model.Node
	Report func() model.Report
	// Leading reports whether this sidecar renews the coordinator's Lease, which
	// then stands in for a heartbeat that has nothing new to say.
	Leading func() bool
	// Refused is called each time that the API server refuses a heartbeat.
	Refused func(error)
}

// A Heartbeat tells the coordinator that a sidecar lives, and how its node is doing.
type Heartbeat struct {
	HeartbeatOptions
	task loop.Task

	current *coordinationv1.Lease
	sent    time.Time
	refusal atomic.Pointer[error]
}

// NewHeartbeat returns a heartbeat.
func NewHeartbeat(o HeartbeatOptions) *Heartbeat {
	h := &Heartbeat{HeartbeatOptions: o}
	h.task = loop.NewTask(h.sync, loop.Options{RetryStart: 200 * time.Millisecond, RetryMax: o.Interval / 4})
	return h
}

// Changed sends the report without waiting for the next beat, if it differs from the last.
func (h *Heartbeat) Changed() { h.task.Kick() }

// Run beats until ctx ends.
func (h *Heartbeat) Run(ctx context.Context) { h.task.Run(ctx) }

// SignOff, called after Run, says that the sidecar has stopped. The Lease stays,
// or the node would look like one that another provisioner serves.
func (h *Heartbeat) SignOff(ctx context.Context) error {
	node := h.Node()
	if node == nil {
		return nil
	}
	report := h.Report()
	report.State = model.Stopped
	h.current = nil // The last beat may have been cut short.
	return h.send(ctx, node, encode(report))
}

func (h *Heartbeat) sync(ctx context.Context) (time.Duration, error) {
	node := h.Node()
	if node == nil {
		return 0, nil
	}
	report := encode(h.Report())
	unchanged := h.current != nil && h.current.Annotations[names.Report] == report && h.current.OwnerReferences[0].UID == node.UID
	if unchanged {
		if wait := h.Interval - time.Since(h.sent); wait > 0 {
			return wait, nil
		}
		if h.Leading() {
			return h.Interval, nil
		}
	}
	ctx, cancel := context.WithTimeout(ctx, max(h.Interval/3, 2*time.Second))
	defer cancel()
	err := h.send(ctx, node, report)
	if err == nil || client.Rejected(err) {
		h.refusal.Store(&err)
	}
	if client.Rejected(err) {
		h.Refused(err)
		return h.Interval, nil // Unlike an outage, this is not going to pass in a moment.
	}
	return h.Interval, err
}

// Outcome returns whether the API server has answered a heartbeat yet, and why it refused the last one if it did.
func (h *Heartbeat) Outcome() (answered bool, refusal error) {
	last := h.refusal.Load()
	return last != nil, ptr.Deref(last, nil)
}

func (h *Heartbeat) send(ctx context.Context, node *model.Node, report string) (err error) {
	lease := h.current
	h.current = nil
	if lease == nil {
		if lease, err = read(ctx, h.Leases, names.HeartbeatLease(h.Driver, node.Name)); err != nil {
			return err
		}
	}
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, names.Report, report)
	lease.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}
	h.sent = time.Now()
	h.current, err = renew(ctx, h.Leases, lease, h.Driver, node.Name, missedBeats*h.Interval)
	return err
}

// encode keeps a report within what an annotation may hold: a heartbeat that the
// API server refused would make the node look dead.
func encode(report model.Report) string {
	encoded, _ := json.Marshal(report) // Strings and numbers always encode.
	if len(encoded) > maxReport && report.Listing != nil {
		report.Listing = &model.Listing{Request: report.Listing.Request, Error: "its report has no room for a list of volumes"}
		return encode(report)
	}
	if len(encoded) > maxReport {
		report.Space, report.Audit, report.Sources, report.Failures = nil, nil, nil, nil
		report.Problems = []string{fmt.Sprintf("its report would have %d bytes, over the limit of %d, so it leaves out its room and its audit, "+
			"and takes no Immediate claims; use fewer classes", len(encoded), maxReport)}
		encoded, _ = json.Marshal(report)
	}
	return string(encoded)
}

// LastReport returns what a node's sidecar last reported, or nil if it has no Lease.
func LastReport(ctx context.Context, api typed.LeaseInterface, driver, node string) (*model.Report, error) {
	lease, err := read(ctx, api, names.HeartbeatLease(driver, node))
	if err != nil || lease.ResourceVersion == "" {
		return nil, err
	}
	return new(model.ReportOf(lease)), nil
}

// read returns the named Lease, or an unsaved one if there is none.
func read(ctx context.Context, api typed.LeaseInterface, name string) (*coordinationv1.Lease, error) {
	lease, err := api.Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: name}}, nil
	case err != nil:
		return nil, fmt.Errorf("read Lease %s: %w", name, err)
	}
	return lease, nil
}

// renew writes lease for holder, unless it has changed since it was read.
func renew(
	ctx context.Context, api typed.LeaseInterface, lease *coordinationv1.Lease, driver, holder string, duration time.Duration,
) (saved *coordinationv1.Lease, err error) {
	metav1.SetMetaDataLabel(&lease.ObjectMeta, names.DriverLabel, driver)
	lease.ManagedFields = nil
	lease.Spec.HolderIdentity = &holder
	lease.Spec.LeaseDurationSeconds = new(int32(math.Ceil(duration.Seconds())))
	lease.Spec.RenewTime = new(metav1.NowMicro())
	if lease.ResourceVersion == "" {
		saved, err = api.Create(ctx, lease, metav1.CreateOptions{})
	} else {
		saved, err = api.Update(ctx, lease, metav1.UpdateOptions{})
	}
	if err != nil {
		return nil, fmt.Errorf("write Lease %s: %w", lease.Name, err)
	}
	return saved, nil
}
