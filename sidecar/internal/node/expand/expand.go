// Package expand grows the node's volumes. It is external-resizer for one node,
// and speaks the same status protocol with kubelet.
package expand

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// Options are an Expander's dependencies.
type Options struct {
	Local                *state.View
	Events               *events.Recorder
	Workers              int
	RetryStart, RetryMax time.Duration
	// Changed says that a volume has grown. It must not block.
	Changed func()
}

// An Expander answers claims whose request has been raised.
type Expander struct {
	Options
	claims   *loop.Loop[string]
	refusals loop.Map[types.UID, refusal]
}

// A refusal is the driver's final no to a size. Only then is it safe to try another.
type refusal struct {
	size int64
	// notBefore is set for a size that is infeasible.
	notBefore time.Time
}

// New returns an expander that follows o.Local.
func New(o Options) *Expander {
	e := &Expander{Options: o}
	e.claims = loop.New(e.sync, loop.Options{Name: "resize", Workers: o.Workers, RetryStart: o.RetryStart, RetryMax: o.RetryMax})
	e.claims.Resync(func() []string { return o.Local.Claims.Keys(e.due) })
	o.Local.Claims.OnChange(e.claimChanged)
	o.Local.OnWorkable(e.queue)
	return e
}

// Run expands until ctx ends.
func (e *Expander) Run(ctx context.Context) { e.claims.Run(ctx) }

// due reports whether, by the cache, it is our turn to grow a claim.
func (e *Expander) due(c *state.Claim) bool {
	refused, _ := e.refusals.Get(c.UID)
	return c.NeedsResize() && !withKubelet(c.Object) && time.Now().After(refused.notBefore)
}

func (e *Expander) queue(c *state.Claim) {
	if c != nil && c.NeedsResize() {
		e.claims.Add(c.Key())
	}
}

func (e *Expander) claimChanged(old, current *state.Claim) {
	if old != nil && (current == nil || !current.NeedsResize()) {
		e.refusals.Delete(old.UID)
	}
	if current == nil {
		return
	}
	// Our own writes must not cut a retry's delay short; kubelet's may clear the way.
	newRequest := old == nil || !old.NeedsResize() || old.Bytes != current.Bytes
	handedBack := old != nil && withKubelet(old.Object) && !withKubelet(current.Object)
	if newRequest || handedBack {
		e.queue(current)
	}
}

func (e *Expander) sync(ctx context.Context, key string) (time.Duration, error) {
	c := e.Local.Claims.Get(key)
	if c == nil || !c.NeedsResize() || !e.Local.Driver.Up() {
		return 0, nil
	}
	pv, err := e.Local.HeldVolume(ctx, c)
	if pv == nil {
		return 0, err
	}
	// The protocol turns on our own last write, which the cache may not show yet.
	pvc, err := e.Local.Live.PVC(ctx, c.Subject())
	if pvc == nil || !state.ClaimOf(pvc).NeedsResize() {
		return 0, err
	}

	refused, _ := e.refusals.Get(c.UID)
	now := situation{refused: refused.size}
	if e.Local.Driver.Can.ControllerExpand {
		now.grown = model.Bytes(pv.Object.Spec.Capacity.Storage())
	}
	step, due := nextStep(pvc, now)
	if !due {
		return 0, nil
	}
	// Kubelet gets a size that it has found infeasible back at the slow rate.
	if progress(pvc) == corev1.PersistentVolumeClaimNodeResizeInfeasible && step.resumed && refused.size != step.size {
		refused = refusal{step.size, time.Now().Add(e.RetryMax)}
		e.refusals.Set(c.UID, refused)
	}
	if wait := time.Until(refused.notBefore); wait > 0 && refused.size == step.size {
		return wait, nil
	}
	return e.grow(ctx, c, pv.Object, step)
}

func (e *Expander) grow(ctx context.Context, c *state.Claim, pv *corev1.PersistentVolume, s step) (time.Duration, error) {
	if err := e.markStarted(ctx, c, s.size); err != nil {
		return 0, err
	}
	e.refusals.Delete(c.UID)
	e.sayResizing(c)

	size, onNode, err := e.expand(ctx, pv, s)
	if err != nil {
		return e.failed(ctx, c, s.size, err)
	}
	e.Changed()
	// Where only kubelet expands, the PV's size is a request to it, and can be taken back.
	if size > pv.Spec.Capacity.Storage().Value() || !e.Local.Driver.Can.ControllerExpand {
		if err := e.Local.Live.EditPV(ctx, pv, client.Fields{"capacity": storage(size)}); err != nil {
			return 0, err
		}
	}
	if onNode {
		e.sayFileSystemPending(c)
		return 0, e.markNodePending(ctx, c)
	}
	e.sayResized(c)
	// The request may have been raised again meanwhile.
	return time.Millisecond, e.markDone(ctx, c, size)
}

var (
	errCannotExpand = errors.New("the driver lacks the EXPAND_VOLUME capability")
	errTooLarge     = errors.New("CSI sizes end below 8Ei")
)

// expand returns the volume's new size, and whether kubelet has to finish the job.
func (e *Expander) expand(ctx context.Context, pv *corev1.PersistentVolume, s step) (size int64, onNode bool, err error) {
	driver := e.Local.Driver
	switch {
	case s.size == math.MaxInt64:
		return 0, false, errTooLarge
	case !driver.Can.ControllerExpand && driver.Can.NodeExpand:
		return s.size, true, nil
	case !driver.Can.ControllerExpand:
		return 0, false, errCannotExpand
	}
	request := &csi.ControllerExpandVolumeRequest{VolumeId: pv.Spec.CSI.VolumeHandle, CapacityRange: &csi.CapacityRange{RequiredBytes: s.size}}
	request.VolumeCapability, _ = volume.Capability(driver.Can, pv) // It is optional, and some mixes of modes have none.
	if request.Secrets, err = e.Local.Live.Secret(ctx, pv.Spec.CSI.ControllerExpandSecretRef); err != nil {
		return 0, false, err
	}
	unlock := e.Local.Locks.Lock(pv.Name)
	reply, err := driver.Client.Expand(ctx, request)
	unlock()
	if err != nil {
		return 0, false, err
	}
	size = cmp.Or(reply.GetCapacityBytes(), s.size)
	if size < s.size {
		return 0, false, fmt.Errorf("the driver grew the volume to %d bytes, but %d were asked for", size, s.size)
	}
	// To a repeated call, a driver may answer that there is nothing left to do.
	return size, reply.GetNodeExpansionRequired() || (s.resumed && driver.Can.NodeExpand), nil
}

func (e *Expander) failed(ctx context.Context, c *state.Claim, size int64, cause error) (time.Duration, error) {
	outcome := csiclient.OutcomeOf(cause)
	refusedByDriver := outcome == csiclient.Invalid || outcome == csiclient.Missing
	refusedByUs := errors.Is(cause, errCannotExpand) || errors.Is(cause, errTooLarge)
	if refusedByDriver || refusedByUs {
		e.refusals.Set(c.UID, refusal{size, time.Now().Add(e.RetryMax)})
		e.warnInfeasible(c, size, cause)
		return e.RetryMax, e.markFailed(ctx, c, cause, true)
	}
	e.warnFailed(c, size, cause)
	if outcome == csiclient.InDoubt {
		return 0, errors.Join(cause, e.markInDoubt(ctx, c)) // The call may still be at work, so the target must stand.
	}
	// If the volume has grown in part, the driver answers a smaller request with the size that it has.
	e.refusals.Set(c.UID, refusal{size: size})
	return 0, errors.Join(cause, e.markFailed(ctx, c, cause, false))
}

func storage(size int64) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(size, resource.BinarySI)}
}
