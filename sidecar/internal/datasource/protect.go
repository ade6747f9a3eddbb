package datasource

import (
	"context"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"
	"k8s.io/client-go/util/retry"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Protect puts the finalizer on a source that is about to be copied.
func (c Client) Protect(ctx context.Context, s model.Source) error {
	err := c.editFinalizers(ctx, s, func(object metav1.Object, finalizer string) []string {
		if slices.Contains(object.GetFinalizers(), finalizer) {
			return object.GetFinalizers()
		}
		return append(object.GetFinalizers(), finalizer)
	})
	if err == nil || readOnlySnapshot(s, err) {
		return nil
	}
	return fmt.Errorf("protect source %s: %w", s, err)
}

// unprotect removes the finalizer. A claim keeps it until it is deleted, which
// spares a much-cloned one two writes per clone.
func (c Client) unprotect(ctx context.Context, s model.Source) error {
	err := c.editFinalizers(ctx, s, func(object metav1.Object, finalizer string) []string {
		if s.Kind == model.FromClaim && object.GetDeletionTimestamp() == nil {
			return object.GetFinalizers()
		}
		return slices.DeleteFunc(slices.Clone(object.GetFinalizers()), func(f string) bool { return f == finalizer })
	})
	if err == nil || apierrors.IsNotFound(err) || readOnlySnapshot(s, err) {
		return nil
	}
	return fmt.Errorf("remove the finalizer of %s: %w", s, err)
}

// readOnlySnapshot reports whether RBAC forbids updating a snapshot. Many drivers' rules do, and restores work under them.
func readOnlySnapshot(s model.Source, err error) bool {
	return s.Kind == model.FromSnapshot && apierrors.IsForbidden(err)
}

type finalizerEdit func(object metav1.Object, finalizer string) []string

func (c Client) editFinalizers(ctx context.Context, s model.Source, edit finalizerEdit) error {
	if s.Kind == model.FromClaim {
		return editFinalizers(ctx, c.Core.PersistentVolumeClaims(s.Namespace), s.Name, names.CloneFinalizer, edit)
	}
	return editFinalizers(ctx, c.Snapshots.VolumeSnapshots(s.Namespace), s.Name, names.SnapshotFinalizer, edit)
}

type updater[T metav1.Object] interface {
	Get(context.Context, string, metav1.GetOptions) (T, error)
	Update(context.Context, T, metav1.UpdateOptions) (T, error)
}

func editFinalizers[T metav1.Object](ctx context.Context, api updater[T], name, finalizer string, edit finalizerEdit) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		object, err := api.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if edited := edit(object, finalizer); len(edited) != len(object.GetFinalizers()) {
			object.SetFinalizers(edited)
			_, err = api.Update(ctx, object, metav1.UpdateOptions{})
		}
		return err
	})
}

// SweeperOptions are a Sweeper's dependencies.
type SweeperOptions struct {
	Client Client
	Driver string
	// InUse reports whether a pending claim or an unfinished create needs a source.
	InUse   func(model.Source) bool
	Workers int
	// Interval is the time between searches for forgotten snapshots. Zero means never.
	Interval time.Duration
}

// A Sweeper removes the finalizers of sources that nothing is copying, whoever added them.
type Sweeper struct {
	SweeperOptions
	sources *loop.Loop[model.Source]
}

// NewSweeper returns a sweeper.
func NewSweeper(o SweeperOptions) *Sweeper {
	s := &Sweeper{SweeperOptions: o}
	s.sources = loop.New(s.sync, loop.Options{Name: "cloning", Workers: o.Workers})
	return s
}

// Consider has the sweeper look at a source that may have fallen out of use.
func (s *Sweeper) Consider(source model.Source) { s.sources.Add(source) }

// ClaimChanged considers the sources that a change to a claim bears on.
func (s *Sweeper) ClaimChanged(old, current *model.Claim) {
	finished := current == nil || !current.Pending()
	if old != nil && s.fillsFromSource(old) && finished {
		s.Consider(*old.Source)
	}
	if current != nil && s.holdsUpDeletion(current) {
		s.Consider(model.Source{Kind: model.FromClaim, Namespace: current.Namespace, Name: current.Name})
	}
}

func (s *Sweeper) fillsFromSource(c *model.Claim) bool {
	return c.Source != nil && c.Unsupported == "" && c.Provisioner == s.Driver
}

// holdsUpDeletion reports whether a claim is being deleted, and has a finalizer that may be ours to remove.
func (s *Sweeper) holdsUpDeletion(c *model.Claim) bool {
	// A claim that was bound by hand names no provisioner, and could be anyone's source.
	mayBeOurs := c.Provisioner == s.Driver || c.Provisioner == ""
	return c.Protected && c.Terminating && mayBeOurs
}

// Run sweeps until ctx ends.
func (s *Sweeper) Run(ctx context.Context) {
	loop.All(ctx, s.sources.Run, loop.NewTask(s.search, loop.Options{}).Run)
}

func (s *Sweeper) sync(ctx context.Context, source model.Source) (time.Duration, error) {
	if s.InUse(source) {
		return 5 * time.Second, nil // Costs no request, and notices a user that died.
	}
	return 0, s.Client.unprotect(ctx, source)
}

// search finds snapshots whose restore ended while nobody was watching.
func (s *Sweeper) search(ctx context.Context) (time.Duration, error) {
	if s.Interval == 0 {
		return 0, nil
	}
	snapshots := s.Client.Snapshots.VolumeSnapshots(metav1.NamespaceAll)
	pages := pager.New(func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) { return snapshots.List(ctx, o) })
	pages.PageBufferSize = 0
	err := pages.EachListItem(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
		if snapshot := item.(metav1.Object); slices.Contains(snapshot.GetFinalizers(), names.SnapshotFinalizer) {
			s.Consider(model.Source{Kind: model.FromSnapshot, Namespace: snapshot.GetNamespace(), Name: snapshot.GetName()})
		}
		return nil
	})
	notForUs := apierrors.IsNotFound(err) || apierrors.IsForbidden(err) // Snapshots are not installed, or RBAC hides them.
	if err != nil && !notForUs {
		return 0, fmt.Errorf("list snapshots: %w", err)
	}
	return s.Interval, nil
}
