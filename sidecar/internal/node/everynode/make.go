package everynode

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// found makes the copy for a claim that has no PV, and enters the race to create one.
func (k *Keeper) found(ctx context.Context, c *state.Claim) (time.Duration, error) {
	class := k.Local.Class(c.Class)
	if class == nil || class.EveryNodeRefusal(c.Claim) != "" || !k.eligible(class) {
		return 0, nil
	}
	name := k.Local.Planner.Name(c.UID)
	made, again, err := k.make(ctx, name, c.Subject(), func() (volume.Plan, error) {
		return k.plan(ctx, c.Namespace, c.Name, name, func(live *state.Claim) bool { return live.Pending() && live.EveryNode })
	})
	if !made.Made {
		return again, err
	}
	switch _, err := k.Local.Live.CreatePV(ctx, made.PV); {
	case err == nil:
		k.sayProvisioned(c, name)
	case !apierrors.IsAlreadyExists(err):
		k.warnNoPV(c, name, err)
		return 0, fmt.Errorf("create PV %s: %w", name, err)
	}
	return again, nil
}

// join makes sure of this node's copy for a PV that exists.
func (k *Keeper) join(ctx context.Context, pv *state.Volume) (time.Duration, error) {
	_, held := k.Journal.Get(pv.Name)
	class := k.Local.Class(pv.Class)
	mismatched, _ := k.mismatched.Get(pv.Name)
	ineligible := class != nil && !k.eligible(class)
	if !held && (mismatched || ineligible) {
		return 0, nil
	}
	ref := pv.Object.Spec.ClaimRef
	claim := model.ClaimRef(ref.Namespace, ref.Name, ref.UID)
	made, again, err := k.make(ctx, pv.Name, claim, func() (volume.Plan, error) {
		plan, err := k.plan(ctx, ref.Namespace, ref.Name, pv.Name, func(live *state.Claim) bool { return live.UID == ref.UID })
		if err == nil {
			plan.PV.Spec.PersistentVolumeReclaimPolicy = pv.Object.Spec.PersistentVolumeReclaimPolicy
		}
		return plan, err
	})
	if !made.Made || made.VolumeID == pv.Handle {
		return again, err
	}

	if result, err := k.reconcile(ctx, pv.Name); err != nil || result == journal.StillOpen {
		return again, err
	}
	k.mismatched.Set(pv.Name, true)
	k.warnIDMismatch(claim, made.VolumeID, pv.Handle)
	return 0, nil
}

func (k *Keeper) eligible(class *model.Class) bool {
	return k.Local.Node() != nil && topology.Allows(class.AllowedTopologies, k.Local.Labels())
}

// errUnwanted means that a live read no longer shows the claim that the cache does.
var errUnwanted = errors.New("the claim has changed")

// make has the driver make the copy, at most once per poll. The entry that it
// returns is Made if the copy exists.
func (k *Keeper) make(
	ctx context.Context, name string, claim events.Subject, newPlan func() (volume.Plan, error),
) (journal.Entry, time.Duration, error) {
	record, held := k.Journal.Get(name)
	if last, _ := k.checked.Get(name); time.Since(last) < k.Poll {
		return record, k.Poll - time.Since(last), nil
	}
	var err error
	plan := record.Plan
	if !held {
		plan, err = newPlan()
	}
	if err == nil {
		record, err = k.Journal.MakeCopy(ctx, plan)
	}
	switch {
	case errors.Is(err, errUnwanted):
		return journal.Entry{}, 0, nil
	case err != nil:
		k.warnCopyFailed(claim, err)
	case !held:
		k.Changed()
	}
	if err != nil && !errors.Is(err, journal.ErrNoCapacity) {
		return journal.Entry{}, 0, err
	}
	k.checked.Set(name, time.Now())
	return record, k.Poll, nil
}

// plan plans a copy from the live claim: a stale one could adopt retained data under another policy.
func (k *Keeper) plan(ctx context.Context, namespace, claimName, name string, wanted func(*state.Claim) bool) (volume.Plan, error) {
	pvc, err := k.Local.Live.PVC(ctx, model.ClaimRef(namespace, claimName, ""))
	switch {
	case err != nil:
		return volume.Plan{}, err
	case pvc == nil || !wanted(state.ClaimOf(pvc)):
		return volume.Plan{}, errUnwanted
	case k.Local.Planner.Name(pvc.UID) != name:
		return volume.Plan{}, fmt.Errorf("its --volume-name flags give the name %s, not %s", k.Local.Planner.Name(pvc.UID), name)
	}
	className := model.ClaimOf(pvc).Class
	class := k.Local.Class(className)
	if class == nil {
		return volume.Plan{}, fmt.Errorf("class %s does not exist", className)
	}
	order, err := k.Local.Planner.Order(ctx, k.Local.API.StorageV1(), pvc, class.StorageClass)
	if err != nil {
		return volume.Plan{}, err
	}
	return k.Local.Planner.PlanCopy(order)
}
