package inventory

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	typedcoordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/apiconn"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// Peers tells the journal's gate what the rest of the cluster has of a volume's data.
type Peers struct {
	Local   *state.View
	Leases  typedcoordinationv1.LeaseInterface
	Clock   *apiconn.Clock
	Sources datasource.Client
}

// Trouble says why a PV's volume cannot be counted on in place of standIn's now, or returns "".
func (p Peers) Trouble(ctx context.Context, pv, standIn *model.Volume) (string, error) {
	held, err := p.Local.Owner(ctx, pv)
	if err != nil {
		return "", err
	}
	if held.Node == "" {
		return "node no longer exists", nil
	}
	report, err := lease.LiveReport(ctx, p.Leases, p.Clock, p.Local.Driver.Name, held.Node)
	switch {
	case err != nil:
		return "", err
	case report == nil || (report.State != model.Ready && report.State != model.Failing):
		return fmt.Sprintf("node %s is out of service", held.Node), nil
	case report.Misses(pv.Name):
		return fmt.Sprintf("volume is missing from node %s", held.Node), nil
	case !report.VouchesFor(standIn):
		return fmt.Sprintf("node %s has not said yet that it has the volume", held.Node), nil
	}
	return "", nil
}

// Snapshots counts those that may depend on a volume of this node.
func (p Peers) Snapshots(ctx context.Context, pv *model.Volume) (int, error) {
	count, err := p.Sources.Dependents(ctx, pv, p.Local.NodeName)
	if apierrors.IsForbidden(err) {
		return 0, nil // csi-snapshotter would share our account, and cannot do without that right.
	}
	return count, err
}
