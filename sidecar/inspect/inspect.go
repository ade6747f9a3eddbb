// Package inspect makes the reports behind the explain and status commands. It reads the
// cluster once, applies the same rules as the coordinator, and changes nothing.
package inspect

import (
	"context"
	"slices"

	"k8s.io/client-go/rest"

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

// A clusterState is a driver's state, with the questions that reports ask of it.
type clusterState struct{ *survey.State }

func (i *Inspector) load(ctx context.Context, driver string) (*clusterState, error) {
	s, err := i.cluster.Load(ctx, driver)
	if err != nil {
		return nil, err
	}
	return &clusterState{s}, nil
}

// needsCoordinator reports whether a sidecar counts on a coordinator that is not there.
func (s *clusterState) needsCoordinator() bool {
	return !s.Coordinator.Live && !s.Standby.Live && slices.ContainsFunc(s.Heartbeats.List(), func(h *model.Heartbeat) bool { return !h.Unrouted })
}

const startCoordinator = "Start `csi-node-provisioner coordinator`, or give the sidecars --coordinator=true, and check their logs for missing permissions."
