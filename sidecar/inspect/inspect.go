// Package inspect makes the reports behind the explain and status commands, and
// does the work of adopt and cleanup. It reads the cluster once, and applies the same
// rules as the coordinator.
package inspect

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// An Inspector looks into one cluster. It needs to list the objects that the coordinator watches.
type Inspector struct {
	client  kubernetes.Interface
	sources datasource.Client
}

// New returns an inspector for the cluster behind config.
func New(config *rest.Config) (*Inspector, error) {
	config = rest.CopyConfig(config)
	config.QPS, config.Burst = 200, 400
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	snapshots, err := snapshotclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	return &Inspector{client: client, sources: datasource.Client{Core: client.CoreV1(), Snapshots: snapshots}}, nil
}

// Coordinator describes a driver's coordinator.
type Coordinator struct {
	// Holder is "node/NAME" for a sidecar, and starts with the pod's name otherwise.
	Holder  string    `json:"holder"`
	Renewed time.Time `json:"renewed"`
	// Live is judged by this machine's clock.
	Live bool `json:"live"`
}

// A clusterState is the cluster at one moment, as a driver sees it.
type clusterState struct {
	*state.View
	coordinator, standby Coordinator
	leaseNamespaces      sets.Set[string]
	// report is the coordinator's. It has problems only if that runs on its own, or has resigned.
	report model.Report
	// grace is the driver's --rescue-grace.
	grace time.Duration
}

// defaultGrace stands in where no report tells, as none of the first release's does.
const defaultGrace = 30 * time.Second

func (i *Inspector) leases(ctx context.Context, selector string) ([]coordinationv1.Lease, error) {
	list, err := i.client.CoordinationV1().Leases(metav1.NamespaceAll).List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, fmt.Errorf("list Leases: %w", err)
	}
	return list.Items, nil
}

func (i *Inspector) leasesOf(ctx context.Context, driver string) ([]coordinationv1.Lease, error) {
	selector, err := labels.ValidatedSelectorFromSet(labels.Set{names.DriverLabel: driver})
	if err != nil {
		return nil, fmt.Errorf("%q is not the name of a CSI driver", driver)
	}
	return i.leases(ctx, selector.String())
}

func (i *Inspector) load(ctx context.Context, driver string) (*clusterState, error) {
	leases, err := i.leasesOf(ctx, driver)
	if err != nil {
		return nil, err
	}
	s, o := &clusterState{leaseNamespaces: sets.New[string]()}, state.Options{Client: i.client, Driver: driver, SeePods: true, SeeCapacity: true}
	// A command cannot stay to time a node's silence, so it trusts the sender's clock.
	o.Age = func(_, stamped time.Time) time.Duration { return time.Since(stamped) }
	o.LastLed = func(node string) (renewed time.Time) {
		if s.coordinator.Live && node == lease.NodeOf(s.coordinator.Holder) {
			renewed = s.coordinator.Renewed
		}
		return renewed
	}
	for _, l := range leases {
		switch s.leaseNamespaces.Insert(l.Namespace); {
		case l.Spec.RenewTime == nil:
		case l.Name == names.CoordinatorLease(driver) && !s.coordinator.Live:
			s.coordinator, s.report = holderOf(&l), model.ReportOf(&l)
		case l.Name == names.StandbyLease(driver) && !s.standby.Live:
			s.standby = holderOf(&l)
		}
	}
	o.Moves = s.report.Moves
	s.View = state.New(o)
	if err := s.Caches().Load(ctx); err != nil {
		return nil, fmt.Errorf("read the cluster: %w", err)
	}
	for _, h := range s.Heartbeats.List() {
		s.grace = cmp.Or(s.grace, h.Grace)
	}
	s.grace = cmp.Or(s.report.Grace, s.grace, defaultGrace)
	return s, nil
}

func holderOf(l *coordinationv1.Lease) Coordinator {
	holder, duration := ptr.Deref(l.Spec.HolderIdentity, ""), time.Duration(ptr.Deref(l.Spec.LeaseDurationSeconds, 0))*time.Second
	return Coordinator{Holder: holder, Renewed: l.Spec.RenewTime.Time, Live: holder != "" && time.Since(l.Spec.RenewTime.Time) < duration}
}

// sortedNodes returns every node, by name.
func (s *clusterState) sortedNodes() []*model.Node {
	nodes := s.Nodes.List()
	slices.SortFunc(nodes, func(a, b *model.Node) int { return cmp.Compare(a.Name, b.Name) })
	return nodes
}

// needsCoordinator reports whether a sidecar counts on a coordinator that is not there.
func (s *clusterState) needsCoordinator() bool {
	return !s.coordinator.Live && !s.standby.Live && slices.ContainsFunc(s.Heartbeats.List(), func(h *model.Heartbeat) bool { return !h.Unrouted })
}

const startCoordinator = "Start `csi-node-provisioner coordinator`, or give the sidecars --coordinator=true, and check their logs for missing permissions."
