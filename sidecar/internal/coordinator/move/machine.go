// Package move takes one VolumeMove after another through its phases. docs/move.md describes them, and each has a file.
//
// A move asks for its new volume through a staging claim in our own namespace, so the node makes and deletes that
// like any other. The write of the phase Switching is the commit: before it a move can only be undone, and after it only finished.
//
// Every step starts from live reads, and can be repeated or cut short at any point.
package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/transfer"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/replace"
)

// A cluster is what a move needs besides its own objects. Reads are live, and return nil for what does not exist.
type cluster interface {
	replace.Claims
	PVC(context.Context, *corev1.ObjectReference) (*corev1.PersistentVolumeClaim, error)
	// Users returns the pods that have a claim's old volume, or that are tied to its node.
	Users(context.Context, *v1alpha1.Volume) ([]*corev1.Pod, error)
	// WhyNotEvict says why an eviction would end a pod's work for good, or returns "".
	WhyNotEvict(context.Context, *corev1.Pod) (string, error)
	Evict(ctx context.Context, pod *corev1.Pod, dryRun bool) error
	// Obstacle says why the claims' pods could not run on the target, or returns "".
	Obstacle(ctx context.Context, to string, volumes []v1alpha1.Volume) (string, error)
	// Successors counts a claim's pods that are Ready on a node, and names one that is not.
	Successors(ctx context.Context, claim *corev1.ObjectReference, node string) (ready int, unready string, err error)
	// SourceNode returns the node that a clone or restore can be made on, or "" if that is any or unknown.
	SourceNode(context.Context, *model.Claim) string
	Node(name string) nodeStatus
	Class(name string) *model.Class
}

// A nodeStatus is what a move needs to know of a node.
type nodeStatus struct {
	model.Report
	state    placement.NodeState
	notReady bool
	heard    time.Time
}

// A copier makes one volume equal to another.
type copier interface {
	Prepare(context.Context, transfer.Job) error
	Run(context.Context, transfer.Job, transfer.Stage) (transfer.Report, error)
	Stop(ctx context.Context, job transfer.Job, force bool) (waiting string, err error)
}

// A ledger stores moves. Its writes fail if the move has changed since it was read, and bring it up to date.
type ledger interface {
	// get returns nil for a move that does not exist.
	get(ctx context.Context, name string) (*v1alpha1.VolumeMove, error)
	save(context.Context, *v1alpha1.VolumeMove) error
	// close lets a move that has ended be deleted.
	close(context.Context, *v1alpha1.VolumeMove) error
}

// A machine takes moves through their phases.
type machine struct {
	cluster
	// namespace is our own.
	namespace, driver string
	// grace is the unit of a move's patience.
	grace time.Duration
	// off has every move that is not committed undone.
	off bool

	copier     copier
	pvs        client.Store[corev1.PersistentVolume]
	staging    client.Store[corev1.PersistentVolumeClaim]
	configMaps client.Store[corev1.ConfigMap]

	// timers say since when a try has been waiting for something. A new coordinator starts them over.
	timers loop.Timers[timer]
}

type timer struct{ try, what string }

func (m *machine) replacer() replace.Steps {
	return replace.Steps{PVs: m.pvs, Claims: m.cluster, Namespace: m.namespace}
}

// A run is one look at a move, and the steps that follow from it.
type run struct {
	*machine
	ledger ledger
	move   *v1alpha1.VolumeMove
	status *v1alpha1.VolumeMoveStatus
	// stored is the status as the ledger has it.
	stored *v1alpha1.VolumeMoveStatus
	parts  []part
	// sealed says that this run has seen to it that no mover can reach the new volumes.
	sealed bool
}

// A part is a Volume with its live claim and that claim's PV, either of which may be nil.
type part struct {
	*v1alpha1.Volume
	// name starts the names of its objects.
	name  string
	claim *corev1.PersistentVolumeClaim
	pv    *corev1.PersistentVolume
}

func (p part) sourceName() string { return p.name + names.SourceSuffix }
func (p part) targetName() string { return p.name + "-target" }

func (r *run) try() *v1alpha1.Try { return r.status.Try }

// steps has the work of each phase. A step returns the next phase once its own is complete, or none at the end.
var steps = map[v1alpha1.Phase]func(*run, context.Context) (v1alpha1.Phase, error){
	v1alpha1.Preparing: (*run).prepare,
	v1alpha1.Copying:   (*run).copyLive,
	v1alpha1.Evicting:  (*run).awaitEviction,
	v1alpha1.Fencing:   (*run).fence,
	v1alpha1.Syncing:   (*run).copyRest,
	v1alpha1.Switching: (*run).switchOver,
	v1alpha1.Retiring:  (*run).retire,
	v1alpha1.Reverting: (*run).revert,
}

// maxSteps bounds one look at a move, should another controller keep undoing its writes.
const maxSteps = 40

// advance takes a move that is under way as far as it can go now. The error says what stopped it, and may be a wait.
func (m *machine) advance(ctx context.Context, ledger ledger, move *v1alpha1.VolumeMove) error {
	r := &run{machine: m, ledger: ledger, move: move, status: &move.Status, stored: move.Status.DeepCopy()}
	for taken := 0; ; taken++ {
		next, err := r.step(ctx)
		if errors.Is(err, errUnsaved) {
			return err
		}
		hurried := errors.Is(err, errAgain) || apierrors.IsConflict(err)
		if hurried && taken < maxSteps {
			continue
		}
		if err != nil {
			err = r.judge(err)
		}
		if s, undone := errors.AsType[setback](err); undone {
			r.try().Outcome, r.try().Why = s.outcome, s.why
			next = v1alpha1.Reverting
		} else if err != nil {
			return cmp.Or(r.save(ctx), err)
		}
		if next == "" {
			return r.finish(ctx)
		}
		r.enter(next)
		if err := r.save(ctx); err != nil {
			return err
		}
	}
}

func (r *run) step(ctx context.Context) (v1alpha1.Phase, error) {
	if err := r.observe(ctx); err != nil {
		return "", err
	}
	changed := r.followOwners()
	if !r.undoable() {
		// The PV may be deleted next, so what its owner has written to it must be stored first.
		if err := r.save(ctx); err != nil {
			return "", err
		}
		return steps[r.status.Phase](r, ctx)
	}
	if changed != nil {
		return "", changed
	}
	if err := r.checkWanted(); err != nil {
		return "", err
	}
	if err := r.checkFaults(); err != nil {
		return "", err
	}
	if err := r.save(ctx); err != nil {
		return "", err
	}
	next, err := steps[r.status.Phase](r, ctx)
	if errors.As(err, new(waiting)) && !r.try().Fenced {
		err = cmp.Or(r.checkNodes(), err)
	}
	return next, err
}

func (r *run) undoable() bool {
	return !r.status.Phase.Committed() && r.status.Phase != v1alpha1.Reverting
}

func (r *run) observe(ctx context.Context) (err error) {
	r.parts = nil
	for i := range r.try().Volumes {
		p := part{Volume: &r.try().Volumes[i], name: fmt.Sprint(r.try().Name, "-", i)}
		if p.claim, err = r.PVC(ctx, p.Claim); err != nil {
			return err
		}
		if pv := cmp.Or(p.Original, p.Next); pv != nil {
			if p.pv, err = client.Get(ctx, r.pvs, pv.Name); err != nil {
				return err
			}
		}
		r.parts = append(r.parts, p)
	}
	return nil
}

// each takes every part as far as it can go. It returns the first error, or else errAgain, or else the first wait.
func (r *run) each(step func(part) error) error {
	var again, wait error
	for _, p := range r.parts {
		switch err := step(p); {
		case errors.Is(err, errAgain):
			again = err
		case errors.As(err, new(waiting)):
			wait = cmp.Or(wait, err)
		case err != nil:
			return err
		}
	}
	return cmp.Or(again, wait)
}

// job describes the copying of some parts.
func (r *run) job(parts ...part) transfer.Job {
	job := transfer.Job{
		Name: r.try().Name, Attempt: r.try().Attempt, MountTime: outageGraces * r.grace,
		Owner: metav1.OwnerReference{
			APIVersion: v1alpha1.Kind.GroupVersion().String(), Kind: v1alpha1.Kind.Kind, Name: r.move.Name, UID: r.move.UID, Controller: new(true),
		},
	}
	for _, p := range parts {
		job.Volumes = append(job.Volumes, transfer.Volume{
			Name: p.name, From: p.From, To: r.status.To, SourceClaim: p.sourceName(), TargetClaim: p.targetName(),
			Block: p.Block, Live: !p.OnePass, ReadAll: r.classOf(p).ReadsAll, Size: p.Bytes, Room: p.Room,
		})
	}
	return job
}
