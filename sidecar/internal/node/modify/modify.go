// Package modify applies a change of VolumeAttributesClass to the node's volumes. It is that part of
// external-resizer for one node, with the same statuses, conditions and events.
package modify

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// Options are a Modifier's dependencies.
type Options struct {
	Local                *state.View
	Events               *events.Recorder
	Workers              int
	RetryStart, RetryMax time.Duration
	// ExtraMetadata tells the driver the names of the claim and the PV.
	ExtraMetadata bool
}

// A Modifier answers bound claims whose attributes class has changed.
type Modifier struct {
	Options
	claims *loop.Loop[string]
	// answers holds the driver's last final answer. Without one, a change that is InProgress may still take effect.
	answers loop.Map[types.UID, answer]
	// lookups paces the search for a class that does not exist yet.
	lookups *loop.Damper
}

type answer struct {
	target string
	at     time.Time
}

// New returns a modifier that follows o.Local.
func New(o Options) *Modifier {
	m := &Modifier{Options: o, lookups: loop.NewDamper(1, loop.ResyncPeriod)}
	m.claims = loop.New(m.sync, loop.Options{Name: "modify", Workers: o.Workers, RetryStart: o.RetryStart, RetryMax: o.RetryMax})
	m.claims.Resync(func() []string { return o.Local.Claims.Keys(m.due) })
	o.Local.Claims.OnChange(m.claimChanged)
	o.Local.OnWorkable(m.queue)
	return m
}

// Run modifies until ctx ends.
func (m *Modifier) Run(ctx context.Context) { m.claims.Run(ctx) }

func needed(c *state.Claim) bool { return c != nil && c.Needs.Overlaps(model.Modify) }

func (m *Modifier) due(c *state.Claim) bool { return needed(c) && m.slowRetryIn(c.Object) <= 0 }

func (m *Modifier) queue(c *state.Claim) {
	if needed(c) {
		m.claims.Add(c.Key())
	}
}

func (m *Modifier) claimChanged(old, current *state.Claim) {
	if old != nil && (!needed(current) || old.UID != current.UID) {
		m.answers.Delete(old.UID)
	}
	// Our own writes must not cut a retry's delay short.
	if !needed(old) || current == nil || wanted(old.Object) != wanted(current.Object) {
		m.queue(current)
	}
}

// slowRetryIn returns how long a target that was found infeasible is left alone.
func (m *Modifier) slowRetryIn(pvc *corev1.PersistentVolumeClaim) time.Duration {
	last, _ := m.answers.Get(pvc.UID)
	if progress(pvc).Status != corev1.PersistentVolumeClaimModifyVolumeInfeasible || last.target != wanted(pvc) {
		return 0
	}
	return m.RetryMax - time.Since(last.at)
}

func (m *Modifier) sync(ctx context.Context, key string) (time.Duration, error) {
	c := m.Local.Claims.Get(key)
	if !needed(c) || !m.Local.Driver.Up() {
		return 0, nil
	}
	pv, err := m.Local.HeldVolume(ctx, c)
	if pv == nil {
		return 0, err
	}
	if !m.Local.Driver.Can.Modify {
		m.warnUnsupported(c)
		return 0, nil
	}
	// The protocol turns on our own last write, which the cache may not show yet.
	pvc, err := m.Local.Live.PVC(ctx, c.Subject())
	if pvc == nil || !needed(state.ClaimOf(pvc)) {
		return 0, err
	}
	if wait := m.slowRetryIn(pvc); wait > 0 {
		return wait, nil
	}

	_, answered := m.answers.Get(c.UID)
	target, resumed := nextTarget(pvc, answered)
	if target == "" {
		m.sayCanceled(c)
		return 0, m.Local.Live.EditStatus(ctx, c.Subject(), markCanceled)
	}
	class, err := m.class(ctx, c, target, resumed)
	if err != nil {
		return 0, err
	}
	if !resumed {
		if err := m.start(ctx, c, target); err != nil {
			return 0, err
		}
	}
	return m.modify(ctx, c, pv.Object, class)
}

// class returns the target. If that does not exist, it says so and returns when to look again.
func (m *Modifier) class(ctx context.Context, c *state.Claim, name string, resumed bool) (*storagev1.VolumeAttributesClass, error) {
	lookup := [...]string{string(c.UID), name}
	if err := m.lookups.Check(lookup); err != nil {
		return nil, err
	}
	class, err := m.Local.API.StorageV1().VolumeAttributesClasses().Get(ctx, name, metav1.GetOptions{})
	if err == nil {
		return class, nil
	}
	if !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("read VolumeAttributesClass %s: %w", name, err)
	}
	m.warnMissing(c, name)
	if !resumed && progress(c.Object).Status != corev1.PersistentVolumeClaimModifyVolumePending {
		if err := m.Local.Live.EditStatus(ctx, c.Subject(), markPending); err != nil {
			return nil, err
		}
	}
	m.lookups.Count(lookup)
	return nil, m.lookups.Check(lookup)
}

// start records the target before the driver hears of it, so that a restart knows what is in doubt.
func (m *Modifier) start(ctx context.Context, c *state.Claim, target string) error {
	var outdated bool
	err := m.Local.Live.EditStatus(ctx, c.Subject(), func(pvc *corev1.PersistentVolumeClaim) {
		outdated = wanted(pvc) != target
		if !outdated {
			markStarted(pvc, target)
		}
	})
	if err != nil {
		return err
	}
	if outdated {
		return loop.Later(time.Millisecond)
	}
	m.sayModifying(c, target)
	return nil
}

func (m *Modifier) modify(
	ctx context.Context, c *state.Claim, pv *corev1.PersistentVolume, class *storagev1.VolumeAttributesClass,
) (time.Duration, error) {
	if ours := m.Local.Driver.Name; class.DriverName != ours {
		// Another driver's parameters could mean anything to ours, so we refuse in its place.
		refusal := status.Errorf(codes.InvalidArgument, "VolumeAttributesClass %s is for driver %s, not %s", class.Name, class.DriverName, ours)
		return m.failed(ctx, c, class.Name, refusal)
	}
	secrets, err := m.Local.Live.Secret(ctx, volume.ModifySecret(pv))
	if err != nil {
		m.warnFailed(c, err.Error())
		return 0, err
	}
	request := &csi.ControllerModifyVolumeRequest{VolumeId: pv.Spec.CSI.VolumeHandle, Secrets: secrets, MutableParameters: class.Parameters}
	if m.ExtraMetadata {
		request.MutableParameters = labels.Merge(class.Parameters, volume.Metadata(c.Object, pv.Name))
	}
	m.answers.Delete(c.UID)
	unlock := m.Local.Locks.Lock(pv.Name)
	err = m.Local.Driver.Client.Modify(ctx, request)
	unlock()
	if err != nil {
		return m.failed(ctx, c, class.Name, err)
	}

	if err := m.Local.Live.EditPV(ctx, pv, client.Fields{"volumeAttributesClassName": class.Name}); err != nil {
		return 0, err
	}
	if err := m.Local.Live.EditStatus(ctx, c.Subject(), func(pvc *corev1.PersistentVolumeClaim) { markDone(pvc, class.Name) }); err != nil {
		return 0, err
	}
	m.sayModified(c, class.Name)
	return time.Millisecond, nil // The claim may have asked for another class meanwhile.
}

func (m *Modifier) failed(ctx context.Context, c *state.Claim, target string, cause error) (time.Duration, error) {
	// As for external-resizer, ResourceExhausted may come from gRPC itself, and so proves nothing.
	outcome := csiclient.OutcomeOf(cause)
	final := outcome != csiclient.InDoubt && outcome != csiclient.NoRoom
	if final {
		m.answers.Set(c.UID, answer{target, time.Now()})
		m.warnFailed(c, cause.Error())
	} else {
		m.warnFailed(c, cause.Error()+". Still modifying to VAC "+target)
	}
	err := m.Local.Live.EditStatus(ctx, c.Subject(), func(pvc *corev1.PersistentVolumeClaim) { markFailed(pvc, target, cause, final) })
	if err == nil && csiclient.InvalidArgument(cause) {
		return time.Millisecond, nil // The next look goes on to a newer target, or waits for the slow retry.
	}
	return 0, errors.Join(cause, err)
}
