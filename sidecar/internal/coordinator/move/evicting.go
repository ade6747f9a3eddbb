package move

import (
	"cmp"
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
)

// awaitEviction finds out all that can be known while the pods run, and waits until each may be evicted.
func (r *run) awaitEviction(ctx context.Context) (v1alpha1.Phase, error) {
	pods, err := r.catchUp(ctx)
	if err != nil {
		return "", err
	}
	if err := r.checkNodes(); err != nil {
		return "", err
	}
	for _, pod := range pods {
		if err := r.evict(ctx, pod, true); err != nil {
			return "", err
		}
	}
	if err := r.checkDowntime(pods); err != nil {
		return "", err
	}
	if err := r.checkPlacement(ctx); err != nil {
		return "", err
	}
	r.try().Fenced = slices.ContainsFunc(r.parts, func(p part) bool { return p.Original != nil })
	return v1alpha1.Fencing, nil
}

// users returns the pods that have any of the old volumes, by name.
func (r *run) users(ctx context.Context) (all []*corev1.Pod, err error) {
	for _, p := range r.parts {
		if p.Original == nil {
			continue
		}
		pods, err := r.Users(ctx, p.Volume)
		if err != nil {
			return nil, err
		}
		all = append(all, pods...)
	}
	slices.SortFunc(all, func(a, b *corev1.Pod) int { return cmp.Compare(a.Name, b.Name) })
	return slices.CompactFunc(all, func(a, b *corev1.Pod) bool { return a.UID == b.UID }), nil
}

func (r *run) evict(ctx context.Context, pod *corev1.Pod, dryRun bool) error {
	if pod.DeletionTimestamp != nil {
		return nil
	}
	why, err := r.WhyNotEvict(ctx, pod)
	if err != nil {
		return err
	}
	if why != "" {
		return blockedOnPod(pod.Name, "pod %s to end, or for you to delete it, as %s", pod.Name, why)
	}
	err = r.Evict(ctx, pod, dryRun)
	if apierrors.IsTooManyRequests(err) || apierrors.IsInternalError(err) || client.Rejected(err) {
		budget, _ := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause)
		return blockedOnPod(pod.Name, "the eviction of pod %s to be allowed: %s", pod.Name, strings.TrimSpace(err.Error()+" "+budget.Message))
	}
	return client.Failure(err, "evict pod "+pod.Name)
}
