package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// A claimKind makes the i-th claim of a workload.
type claimKind func(r *rig, name string, i int) *corev1.PersistentVolumeClaim

func selected(r *rig, name string, i int) *corev1.PersistentVolumeClaim {
	return selectedClaim(name, r.nodeFor(i))
}

func late(_ *rig, name string, _ int) *corev1.PersistentVolumeClaim { return newClaim(name, lateClass) }

// grouped ties all the claims of one burst together.
func grouped(_ *rig, name string, _ int) *corev1.PersistentVolumeClaim {
	claim := newClaim(name, immediateClass)
	burst, _, _ := strings.Cut(name, "-")
	claim.Annotations = map[string]string{groupAnnotation: burst}
	return claim
}

func immediate(_ *rig, name string, _ int) *corev1.PersistentVolumeClaim {
	return newClaim(name, immediateClass)
}

// atOnce creates claims as fast as the API server takes them.
func atOnce(count int, kind claimKind) workload {
	return func(ctx context.Context, s *stopwatch) error {
		batch := s.rig.newName("burst")
		return inParallel(ctx, count, func(ctx context.Context, i int) error {
			return s.create(ctx, kind(s.rig, fmt.Sprintf("%s-%d", batch, i), i))
		})
	}
}

// spaced creates claims with a gap after each.
func spaced(count int, gap time.Duration, kind claimKind) workload {
	return func(ctx context.Context, s *stopwatch) error {
		for i := range count {
			if err := s.create(ctx, kind(s.rig, s.rig.newName("sample"), i)); err != nil {
				return err
			}
			if err := pause(ctx, gap); err != nil {
				return err
			}
		}
		return nil
	}
}

// pods creates each pod after its claims, as a StatefulSet does. All mount the shared ones too.
func pods(count, claimsEach int, kind claimKind, shared ...string) workload {
	return func(ctx context.Context, s *stopwatch) error {
		batch := s.rig.newName("pod")
		return inParallel(ctx, count, func(ctx context.Context, i int) error {
			name, claims := fmt.Sprintf("%s-%d", batch, i), make([]string, claimsEach)
			for j := range claims {
				claims[j] = fmt.Sprintf("%s-%d", name, j)
				if err := s.create(ctx, kind(s.rig, claims[j], i)); err != nil {
					return err
				}
			}
			_, err := s.rig.api.CoreV1().Pods(namespace).Create(ctx, newPod(name, append(claims, shared...)), metav1.CreateOptions{})
			return err
		})
	}
}

// selfServed creates selected claims and, as soon as the PV controller asks,
// their PVs. That is the least that any provisioner could do.
func selfServed(count int) workload {
	return func(ctx context.Context, s *stopwatch) error {
		g, ctx := errgroup.WithContext(ctx)
		asked, err := s.handedOver(ctx, count)
		if err != nil {
			return err
		}
		g.Go(func() error { return atOnce(count, selected)(ctx, s) })
		g.Go(func() error {
			return inParallel(ctx, count, func(ctx context.Context, _ int) error {
				select {
				case claim := <-asked:
					return s.rig.createVolume(ctx, claim)
				case <-ctx.Done():
					return ctx.Err()
				}
			})
		})
		return g.Wait()
	}
}

// handedOver delivers up to count of the stopwatch's claims, each once, as they come to need a volume.
func (s *stopwatch) handedOver(ctx context.Context, count int) (<-chan *corev1.PersistentVolumeClaim, error) {
	asked, seen := make(chan *corev1.PersistentVolumeClaim, count), map[types.UID]bool{}
	return asked, s.rig.watchClaims(ctx, func(claim *corev1.PersistentVolumeClaim) {
		if s.times(claim) && isHandedOver(claim) && !seen[claim.UID] {
			seen[claim.UID] = true
			asked <- claim
		}
	})
}

func (r *rig) createVolume(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	_, err := r.api.CoreV1().PersistentVolumes().Create(ctx, volumeFor(claim), metav1.CreateOptions{FieldManager: "csi-provisioner"})
	return err
}
