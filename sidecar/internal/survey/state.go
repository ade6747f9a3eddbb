package survey

import (
	"cmp"
	"context"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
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
}

// DefaultGrace stands in where no report tells.
const DefaultGrace = 30 * time.Second

// Load reads all that a driver's coordinator would watch.
func (cl *Cluster) Load(ctx context.Context, driver string) (*State, error) {
	leases, err := cl.LeasesOf(ctx, driver)
	if err != nil {
		return nil, err
	}
	s := &State{LeaseNamespaces: sets.New[string]()}
	for _, l := range leases {
		s.readLease(driver, &l)
	}
	s.View = state.New(state.Options{
		Client: cl.API, Driver: driver, SeePods: true, SeeCapacity: true, Moves: s.Report.Moves, LastLed: s.lastLed,
		// A command cannot stay to time a node's silence, so it trusts the sender's clock.
		Age: func(_, stamped time.Time) time.Duration { return time.Since(stamped) },
	})
	if err := s.Caches().Load(ctx); err != nil {
		return nil, fmt.Errorf("read the cluster: %w", err)
	}
	for _, h := range s.Heartbeats.List() {
		s.Grace = cmp.Or(s.Grace, h.Grace)
	}
	s.Grace = cmp.Or(s.Report.Grace, s.Grace, DefaultGrace)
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
