package survey

import (
	"cmp"
	"context"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Coordinator describes a driver's coordinator.
type Coordinator struct {
	// Holder is "node/NAME" for a sidecar, and starts with the pod's name otherwise.
	Holder  string    `json:"holder"`
	Renewed time.Time `json:"renewed"`
	// Live is judged by this machine's clock.
	Live bool `json:"live"`
}

// A State is the cluster at one moment, as a driver sees it.
type State struct {
	*state.View
	Coordinator, Standby Coordinator
	LeaseNamespaces      sets.Set[string]
	// Namespace is the coordinator's.
	Namespace string
	// Report is the coordinator's. It has problems only if that runs on its own, or has resigned.
	Report model.Report
	// Grace is the driver's --rescue-grace.
	Grace time.Duration
	// Partial states have only the claims, PVs and pods that have been added to them.
	Partial bool
}

// Load reads all that a driver's coordinator would watch.
func (cl *Cluster) Load(ctx context.Context, driver string) (*State, error) {
	return cl.load(ctx, driver, false)
}

// largePage keeps a list's time in line with its length, as the API server goes over all that is left for each page.
const largePage = 20_000

// ManyVolumes is as many PVs as can be listed, with their claims, in about a second.
const ManyVolumes = 5000

// LoadForOne is Load for a question about one object. In a large cluster it leaves out the claims, PVs and pods, for the caller to add those that matter.
func (cl *Cluster) LoadForOne(ctx context.Context, driver string) (*State, error) {
	first, err := cl.API.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return nil, fmt.Errorf("list PVs: %w", err)
	}
	return cl.load(ctx, driver, ptr.Deref(first.RemainingItemCount, 0) > ManyVolumes)
}

func (cl *Cluster) load(ctx context.Context, driver string, partial bool) (*State, error) {
	leases, err := cl.LeasesOf(ctx, driver)
	if err != nil {
		return nil, err
	}
	s := &State{LeaseNamespaces: sets.New[string](), Partial: partial}
	for _, l := range leases {
		s.readLease(driver, &l)
	}
	s.View = state.New(state.Options{
		Client: cl.API, Driver: driver, SeePods: true, SeeCapacity: true, Moves: s.Report.Moves, LastLed: s.lastLed,
		// A command cannot stay to time a node's silence, so it trusts the sender's clock.
		Age: func(_, stamped time.Time) time.Duration { return time.Since(stamped) },
	})
	s.Claims.PageSize = largePage
	s.Volumes.PageSize = largePage
	caches := s.Caches()
	if partial {
		caches = cache.Set{s.Classes, s.Nodes, s.Heartbeats, s.Registrations}
	}
	if err := caches.Load(ctx); err != nil {
		return nil, fmt.Errorf("read the cluster: %w", err)
	}
	for _, h := range s.Heartbeats.List() {
		s.Grace = cmp.Or(s.Grace, h.Grace)
	}
	s.Grace = cmp.Or(s.Report.Grace, s.Grace, diagnosis.DefaultGrace)
	return s, nil
}

// readLease notes the coordinator and the standby. Of Leases in several namespaces, the first live one counts.
func (s *State) readLease(driver string, l *coordinationv1.Lease) {
	s.LeaseNamespaces.Insert(l.Namespace)
	if l.Spec.RenewTime == nil {
		return
	}
	switch {
	case l.Name == names.CoordinatorLease(driver) && !s.Coordinator.Live:
		s.Coordinator = holderOf(l)
		s.Report = model.ReportOf(l)
		s.Namespace = l.Namespace
	case l.Name == names.StandbyLease(driver) && !s.Standby.Live:
		s.Standby = holderOf(l)
	}
}

func (s *State) lastLed(node string) time.Time {
	if s.Coordinator.Live && node == lease.NodeOf(s.Coordinator.Holder) {
		return s.Coordinator.Renewed
	}
	return time.Time{}
}

func holderOf(l *coordinationv1.Lease) Coordinator {
	holder := ptr.Deref(l.Spec.HolderIdentity, "")
	duration := time.Duration(ptr.Deref(l.Spec.LeaseDurationSeconds, 0)) * time.Second
	renewed := l.Spec.RenewTime.Time
	return Coordinator{Holder: holder, Renewed: renewed, Live: holder != "" && time.Since(renewed) < duration}
}
