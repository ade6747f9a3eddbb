package move

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// switchOver gives each claim its new PV, once nothing else can write to the targets.
func (r *run) switchOver(ctx context.Context) (model.MovePhase, error) {
	r.sinceCommit()
	if err := r.dismiss(ctx); err != nil {
		return "", err
	}
	if err := each(r.parts, func(p part) error { return r.replacePV(ctx, p) }); err != nil {
		return "", err
	}
	return model.MoveRetiring, nil
}

// sinceCommit returns how long this process has known of the commit.
func (r *run) sinceCommit() time.Duration { return -r.timers.Left(timer{r.Name(), "commit"}, 0) }

func (r *run) replacePV(ctx context.Context, p part) error {
	switch old := p.pv != nil && p.Original != nil && p.pv.UID == p.Original.UID; {
	case p.pv == nil:
		return cmp.Or(create(ctx, r.pvs, p.Next), waitFor("claim %s to be bound", p.Claim.Name))
	case old && r.fenced(p.pv):
		return cmp.Or(r.removePV(ctx, p.pv), waitFor("the old PV %s to go", p.pv.Name))
	case p.Original == nil && !r.isNext(p):
		// The claim is the only one, and has never had the target.
		return undo(model.MoveCanceled, "claim %s got a volume in another way", p.Claim.Name)
	case !r.isNext(p):
		return blockedOn("you to decide about PV %s, which someone else has bound or made again. To go on with the copy on node %s, delete that PV under the Retain policy", p.pv.Name, r.To)
	case p.claim == nil:
		return nil
	}
	return r.awaitBound(ctx, p.claim, p.pv, r.To)
}

// isNext reports whether the claim's PV is the new one.
func (r *run) isNext(p part) bool {
	return p.pv != nil && p.pv.Spec.CSI != nil && p.pv.Spec.CSI.VolumeHandle == p.Next.Spec.CSI.VolumeHandle && model.VolumeOf(p.pv).Creator == r.To
}

// retire removes the targets' own PVs, and gives up the sources once the target's node is known to have outlived the commit.
func (r *run) retire(ctx context.Context) (model.MovePhase, error) {
	for _, p := range r.parts {
		if target, err := get(ctx, r.pvs, p.Target); err != nil {
			return "", err
		} else if target != nil {
			if err := r.removePV(ctx, target); err != nil {
				return "", err
			}
		}
	}
	state, heard := r.Node(r.To)
	if state != placement.NoNode && time.Since(heard) >= r.sinceCommit() {
		return "", waitFor("a heartbeat from node %s", r.To)
	}
	if err := r.clearSources(ctx); err != nil {
		return "", err
	}
	for _, p := range r.parts {
		if err := r.retireSource(ctx, p, state == placement.NoNode); err != nil {
			return "", err
		}
	}
	for _, p := range r.parts {
		if r.holds(p.pv) {
			if err := r.release(ctx, p.pv); err != nil {
				return "", err
			}
		}
	}
	return "", nil
}

// retireSource hands a source over to the retirer, or says why it stays.
func (r *run) retireSource(ctx context.Context, p part, targetGone bool) error {
	source, err := get(ctx, r.pvs, p.sourceName())
	if !r.holds(source) {
		return err
	}
	var kept string
	switch {
	case !model.VolumeOf(p.Next).Deletable || (p.pv != nil && !model.VolumeOf(p.pv).Deletable):
		kept = "its reclaim policy is Retain"
	case targetGone:
		kept = fmt.Sprintf("node %s no longer exists", r.To)
	case p.claim != nil && (!r.isNext(p) || p.pv.Status.Phase != corev1.VolumeBound):
		kept = "the claim has lost its new PV"
	default:
		metav1.SetMetaDataAnnotation(&source.ObjectMeta, names.Retired, p.claimKey())
	}
	if note := fmt.Sprintf("The old volume is kept as PV %s, as %s.", source.Name, kept); kept != "" && !strings.Contains(r.Why, note) {
		r.Why = strings.TrimSpace(r.Why + " " + note)
		if err := r.save(ctx); err != nil {
			return err
		}
	}
	delete(source.Annotations, names.MovedBy)
	return r.update(ctx, source)
}
