package move

import (
	"context"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
)

// switchOver gives each claim its new PV, once nothing else can write to the new volumes.
func (r *run) switchOver(ctx context.Context) (v1alpha1.Phase, error) {
	r.sinceCommit()
	if err := r.seal(ctx); err != nil {
		return "", err
	}
	if err := r.each(func(p part) error { return r.switchPV(ctx, p) }); err != nil {
		return "", err
	}
	return v1alpha1.Retiring, nil
}

// seal removes the movers and their claims. They have finished, so there is no need to wait for their nodes.
func (r *run) seal(ctx context.Context) error {
	if r.sealed {
		return nil
	}
	if _, err := r.copier.Stop(ctx, r.job(), true); err != nil {
		return err
	}
	if err := r.unstage(ctx); err != nil {
		return err
	}
	r.sealed = true
	return nil
}

// sinceCommit returns how long this process has known of the commit.
func (r *run) sinceCommit() time.Duration { return -r.timers.Left(timer{r.try().Name, "commit"}, 0) }

func (r *run) switchPV(ctx context.Context, p part) error {
	if p.Original == nil && r.shapeOf(p) == foreign {
		// The claim is the only one, and has never had the new volume.
		return undo(v1alpha1.Canceled, "claim %s got a volume in another way", p.Claim.Name)
	}
	if err := r.reshape(ctx, p, switched); err != nil {
		return err
	}
	return r.settleClaim(ctx, p, r.status.To)
}

// unstage deletes the staging claims, which releases the move's own PVs.
func (r *run) unstage(ctx context.Context) error {
	return r.each(func(p part) error {
		if err := client.Delete(ctx, r.staging, p.targetName()); err != nil {
			return err
		}
		return client.Delete(ctx, r.staging, p.sourceName())
	})
}
