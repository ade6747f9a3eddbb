package provision

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// planStaged plans the volume that a move asks for through a staging claim. The request is that of the
// claim which the volume is for, so the driver sees the same names, parameters and secrets as for its original.
func (p *Provisioner) planStaged(ctx context.Context, staging *state.Claim) (volume.Plan, *model.Source, error) {
	var order model.Staging
	if err := json.Unmarshal([]byte(staging.Object.Annotations[names.Staging]), &order); err != nil || order.UID == "" {
		return volume.Plan{}, nil, fmt.Errorf("annotation %s does not name a claim; only the coordinator should set it", names.Staging)
	}
	pvc, err := p.Local.Live.PVC(ctx, order.Claim())
	if err != nil {
		return volume.Plan{}, nil, err
	}
	if pvc == nil {
		return volume.Plan{}, nil, fmt.Errorf("claim %s/%s, which the volume is for, is gone", order.Namespace, order.Name)
	}

	asked := staging.Object.Spec
	pvc.Spec.Resources = asked.Resources
	pvc.Spec.VolumeAttributesClassName = asked.VolumeAttributesClassName
	pvc.Spec.StorageClassName = asked.StorageClassName
	pvc.Spec.Selector = nil
	if !order.Filled {
		pvc.Spec.DataSource, pvc.Spec.DataSourceRef = nil, nil
	}
	c := state.ClaimOf(pvc)
	plan, err := p.planFor(ctx, c)
	if err != nil {
		return volume.Plan{}, nil, err
	}
	sameName := !order.Filled && !p.hasHad(plan.PV.Name)
	return p.Local.Planner.Staged(plan, staging.Object, sameName), c.Source, nil
}

// hasHad reports whether the driver may know a volume by this name, such as one that an earlier move left behind.
// It would answer with that one.
func (p *Provisioner) hasHad(name string) bool {
	ofLineage := func(pv *state.Volume) bool { return pv.Lineage() == name }
	return p.Journal.Knows(name) || slices.ContainsFunc(p.Local.Volumes.List(), ofLineage)
}
