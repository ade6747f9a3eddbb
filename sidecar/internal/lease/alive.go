package lease

import (
	"context"

	coordinationv1 "k8s.io/api/coordination/v1"
	typed "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/apiconn"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// LiveReport returns a node's report if its sidecar has been heard from lately, and otherwise nil.
// It is for one who asks once, and so goes by the times on the Leases.
func LiveReport(ctx context.Context, api typed.LeaseInterface, clock *apiconn.Clock, driver, node string) (*model.Report, error) {
	heartbeat, err := read(ctx, api, names.HeartbeatLease(driver, node))
	if err != nil || heartbeat.ResourceVersion == "" {
		return nil, err
	}
	report := model.ReportOf(heartbeat)
	if renewedLately(heartbeat, clock) {
		return &report, nil
	}
	// A sidecar that coordinates renews that Lease in place of its heartbeat.
	role, err := read(ctx, api, names.CoordinatorLease(driver))
	if err != nil {
		return nil, err
	}
	if holderOf(role) != NodeIdentity(node) || !renewedLately(role, clock) {
		return nil, nil
	}
	return &report, nil
}

func renewedLately(lease *coordinationv1.Lease, clock *apiconn.Clock) bool {
	if lease.Spec.RenewTime == nil {
		return false
	}
	return clock.LeastAge(model.LastWrite(lease), lease.Spec.RenewTime.Time) < durationOf(lease)
}
