package move

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// retire waits for the pods to be Ready on the new node, and gives the old volumes up to package retire.
func (r *run) retire(ctx context.Context) (v1alpha1.Phase, error) {
	if err := r.each(func(p part) error { return r.removeOwnPV(ctx, p.Target) }); err != nil {
		return "", err
	}
	if err := r.awaitTarget(ctx); err != nil {
		if !errors.As(err, new(waiting)) || !r.givesUp() {
			return "", err
		}
		if r.try().Outcome == v1alpha1.Done && calledOff(r.move) == "" {
			r.try().Outcome = v1alpha1.Failed
			r.remark("The claims have moved to node %s, but the move gave up %v.", r.status.To, err)
		}
	}
	if err := r.each(func(p part) error { return r.retireSource(ctx, p) }); err != nil {
		return "", err
	}
	for _, p := range r.parts {
		if !r.holds(p.pv) {
			continue
		}
		if err := r.unlock(ctx, p.pv); err != nil {
			return "", err
		}
	}
	return "", client.Delete(ctx, r.configMaps, r.reservationName())
}

// givesUp reports whether to end the move without its pods running. The old volumes still wait for them.
func (r *run) givesUp() bool {
	return r.overdue(r.patience()) || calledOff(r.move) != "" || r.Node(r.status.To).state == placement.NoNode
}

// awaitTarget returns nil once the new node has outlived the commit, and the pods that were evicted are Ready there.
func (r *run) awaitTarget(ctx context.Context) error {
	if err := r.awaitPods(ctx); err != nil {
		return err
	}
	if target := r.Node(r.status.To); target.state == placement.NoNode || time.Since(target.heard) >= r.sinceCommit() {
		return waitFor("a heartbeat from node %s", r.status.To)
	}
	return nil
}

func (r *run) awaitPods(ctx context.Context) error {
	if r.status.EvictedAt == nil || r.status.Downtime != nil {
		return nil
	}
	running := 0
	for _, p := range r.parts {
		ready, unready, err := r.Successors(ctx, p.Claim, r.status.To)
		if err != nil {
			return err
		}
		if unready != "" {
			return waitFor("pod %s to be Ready", unready)
		}
		running += ready
	}
	wanted := slices.ContainsFunc(r.parts, func(p part) bool { return p.claim != nil && p.claim.DeletionTimestamp == nil })
	switch {
	case running > 0:
		r.status.Downtime = &metav1.Duration{Duration: time.Since(r.status.EvictedAt.Time).Round(time.Second)}
	case wanted && !r.overdue(r.grace): // After that, the workload is taken to have been scaled down.
		return waitFor("the pods to be made again")
	}
	return nil
}

// removeOwnPV deletes one of the move's own PVs, and leaves its volume to the claim's.
func (r *run) removeOwnPV(ctx context.Context, name string) error {
	pv, err := client.Get(ctx, r.pvs, name)
	if pv == nil {
		return err
	}
	return client.DeletePV(ctx, r.pvs, pv)
}

// retireSource marks an old volume for deletion, or says why it stays.
func (r *run) retireSource(ctx context.Context, p part) error {
	source, err := client.Get(ctx, r.pvs, p.sourceName())
	if !r.holds(source) {
		return err
	}
	if why := r.whyKeepSource(p); why != "" {
		r.remark("The old volume is kept as PV %s, as %s.", source.Name, why)
	} else {
		metav1.SetMetaDataAnnotation(&source.ObjectMeta, names.Retired, cache.Key(p.Claim.Namespace, p.Claim.Name))
	}
	if err := r.save(ctx); err != nil {
		return err
	}
	dateCopy(source)
	return r.unlock(ctx, source)
}

func (r *run) whyKeepSource(p part) string {
	switch {
	case !model.VolumeOf(p.Next).Deletable:
		return "its reclaim policy is Retain"
	case r.Node(r.status.To).state == placement.NoNode:
		return fmt.Sprintf("node %s no longer exists", r.status.To)
	case p.claim != nil && r.shapeOf(p) != switched:
		return "the claim has lost its new PV"
	}
	return ""
}

// remark adds a sentence to the message that the move ends with, once.
func (r *run) remark(format string, args ...any) {
	if sentence := fmt.Sprintf(format, args...); !strings.Contains(r.try().Why, sentence) {
		r.try().Why = strings.TrimSpace(r.try().Why + " " + sentence)
	}
}
