// Package inspect makes the reports behind the explain and status commands. It gathers
// what package diagnosis needs, prints the findings, and changes nothing.
package inspect

import (
	"context"
	"slices"

	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// An Inspector looks into one cluster. It needs to list the objects that the coordinator watches.
type Inspector struct {
	cluster *survey.Cluster
}

// New returns an inspector for the cluster behind config.
func New(config *rest.Config) (*Inspector, error) {
	cluster, err := survey.Connect(config)
	if err != nil {
		return nil, err
	}
	return &Inspector{cluster: cluster}, nil
}

// Drivers returns the named drivers as the cluster spells them or, if none is named, all that have sidecars.
func (i *Inspector) Drivers(ctx context.Context, typed []string) ([]string, error) {
	if len(typed) == 0 {
		return i.cluster.Drivers(ctx)
	}
	return i.cluster.FindDrivers(ctx, typed)
}

// A Move is one claim's move to another node.
type Move = survey.Move

// A Drain says what a drain of a node waits for, or should.
type Drain = diagnosis.Drain

// A clusterState is a driver's state, with the questions that reports ask of it.
type clusterState struct {
	*survey.State
	known *diagnosis.Cluster
	// hasSnapshots is known once the holdings have been counted.
	hasSnapshots bool
	// lacksUnrouted says that a partial state has only some of the PVs without a route label.
	lacksUnrouted bool
}

func (i *Inspector) load(ctx context.Context, driver string) (*clusterState, error) {
	return i.stateOf(i.cluster.Load(ctx, driver))
}

func (i *Inspector) stateOf(s *survey.State, err error) (*clusterState, error) {
	if err != nil {
		return nil, err
	}
	routed := slices.ContainsFunc(s.Heartbeats.List(), func(h *model.Heartbeat) bool { return !h.Unrouted })
	return &clusterState{State: s, known: &diagnosis.Cluster{
		View: s.View, Grace: s.Grace, Led: s.Coordinator.Live, Leaderless: routed && !s.Coordinator.Live && !s.Standby.Live,
		Running: &state.RunningPods{API: i.cluster.API.CoreV1()},
	}}, nil
}
