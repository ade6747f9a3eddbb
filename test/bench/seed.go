package main

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
)

const (
	// Seeded claims have their own namespace, to stay out of the benchmark's watch.
	seedNamespace = "seeded"
	otherNodes    = 100
)

func otherNode(i int) string { return fmt.Sprintf("other-%03d", i%otherNodes) }

func seededClaim(i int) string { return fmt.Sprintf("data-%06d", i) }

// A pair is a bound claim and its PV.
type pair struct {
	claim  *corev1.PersistentVolumeClaim
	volume *corev1.PersistentVolume
}

// addOtherNodes adds the nodes of the seeded volumes. They list the driver but
// run no sidecar, so they are closed to pods.
func (r *rig) addOtherNodes(ctx context.Context) error {
	if err := r.Apply(ctx, "{apiVersion: v1, kind: Namespace, metadata: {name: "+seedNamespace+"}}"); err != nil {
		return err
	}
	return inParallel(ctx, otherNodes, func(ctx context.Context, i int) error {
		return r.registerNode(ctx, otherNode(i), corev1.Taint{Key: "other", Effect: corev1.TaintEffectNoSchedule})
	})
}

// seed raises the number of bound volumes on other nodes to total, by at least
// two. The first is the model for the copies, and the last proves that the
// controllers have caught up.
func (r *rig) seed(ctx context.Context, total int) error {
	r.bench.progress("seeding up to %d volumes", total)
	model, err := r.bindByHand(ctx, r.seeded)
	if err != nil {
		return err
	}
	if err := r.withoutControllers(func() error { return r.storeCopies(ctx, model, r.seeded+1, total-1) }); err != nil {
		return err
	}
	if _, err := r.bindByHand(ctx, total-1); err != nil {
		return err
	}
	r.seeded = total
	return r.awaitIdle(ctx, r.controllers()...)
}

// bindByHand plays the user, the scheduler and external-provisioner, so that
// the objects carry the managed fields that they would in a real cluster.
func (r *rig) bindByHand(ctx context.Context, i int) (p pair, err error) {
	claim := newClaim(seededClaim(i), lateClass)
	claim.Namespace = seedNamespace
	if claim, err = r.createClaim(ctx, claim); err != nil {
		return p, err
	}
	choice := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%q}}}`, selectedNodeAnnotation, otherNode(i))
	_, err = r.claims(seedNamespace).Patch(ctx, claim.Name, types.MergePatchType, choice, metav1.PatchOptions{FieldManager: "kube-scheduler"})
	if err != nil {
		return p, err
	}
	if claim, err = r.awaitClaim(ctx, claim, "need a volume", isHandedOver); err != nil {
		return p, err
	}
	if err := r.createVolume(ctx, claim); err != nil {
		return p, err
	}
	if p.claim, err = r.awaitClaim(ctx, claim, "be Bound", isBound); err != nil {
		return p, err
	}
	p.volume, err = r.api.CoreV1().PersistentVolumes().Get(ctx, p.claim.Spec.VolumeName, metav1.GetOptions{})
	return p, err
}

// numbered returns a copy as the i-th seeded volume.
func (p pair) numbered(i int) pair {
	claim, volume := p.claim.DeepCopy(), p.volume.DeepCopy()
	claim.Name, claim.UID = seededClaim(i), uuid.NewUUID()
	claim.Annotations[selectedNodeAnnotation] = otherNode(i)
	own := volumeFor(claim)
	volume.Name, volume.UID, volume.Spec = own.Name, uuid.NewUUID(), own.Spec
	claim.Spec.VolumeName = volume.Name
	claim.ResourceVersion, volume.ResourceVersion = "", ""
	return pair{claim, volume}
}

// storeCopies writes the volumes numbered from first up to end, and returns
// once the API server's caches hold them.
func (r *rig) storeCopies(ctx context.Context, model pair, first, end int) error {
	store, err := newEtcd(r.Etcd)
	if err != nil {
		return err
	}
	last := model
	for start := first; start < end; start += etcdBatch / 2 {
		var entries []entry
		for i := start; i < min(start+etcdBatch/2, end); i++ {
			last = model.numbered(i)
			entries = append(entries,
				entry{"persistentvolumeclaims/" + seedNamespace + "/" + last.claim.Name, last.claim},
				entry{"persistentvolumes/" + last.volume.Name, last.volume})
		}
		if err := store.put(ctx, entries); err != nil {
			return err
		}
	}
	return r.await(ctx, "the API server to see the seeded volumes", pollInterval, func(ctx context.Context) (bool, error) {
		cached := metav1.GetOptions{ResourceVersion: "0"}
		_, err := r.claims(seedNamespace).Get(ctx, last.claim.Name, cached)
		if err == nil {
			_, err = r.api.CoreV1().PersistentVolumes().Get(ctx, last.volume.Name, cached)
		}
		return err == nil, ignoreNotFound(err)
	})
}

// withoutControllers keeps the controllers from acting on half a pair, and lets
// them list the result, which is quicker than watching it grow.
func (r *rig) withoutControllers(work func() error) error {
	for _, p := range r.controllers() {
		p.Kill()
	}
	if err := work(); err != nil {
		return err
	}
	for _, p := range r.controllers() {
		if err := p.Restart(); err != nil {
			return err
		}
	}
	return nil
}
