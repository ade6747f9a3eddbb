package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// RequestMoves asks the coordinator for the planned moves. They go on whatever becomes of the caller.
func (ad *Admin) RequestMoves(ctx context.Context, moves []Move) (errs error) {
	for n := range moves {
		m := &moves[n]
		if m.Phase != MovePlanned {
			continue
		}
		m.Phase, m.Message, m.Plan, m.object = string(v1alpha1.Queued), "", nil, ""
		if m.spec != nil {
			errs = errors.Join(errs, ad.request(ctx, m))
		}
	}
	return errs
}

// request creates a VolumeMove or, for a user who may not, annotates the claim.
func (ad *Admin) request(ctx context.Context, m *Move) error {
	prefix := strings.TrimRight(fmt.Sprintf("%.40s", m.Claim), ".-") + "-"
	object := &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{GenerateName: prefix}, Spec: *m.spec}
	created, err := ad.cluster.Moves(m.home).Create(ctx, object, metav1.CreateOptions{})
	if err == nil {
		m.object = created.Name
		return nil
	}
	if !apierrors.IsForbidden(err) {
		return fmt.Errorf("create a VolumeMove in namespace %s: %w", m.home, err)
	}
	// Each value of the annotation starts one move, so an earlier one must go first.
	if err := ad.live().Annotate(ctx, m.ref(), client.Fields{names.MoveTo: nil}); err != nil {
		return err
	}
	return ad.live().Annotate(ctx, m.ref(), client.Fields{names.MoveTo: cmp.Or(m.spec.To, names.AnyNode), names.MoveStatus: nil})
}

// CancelMoves calls the moves off. One that has been committed is finished all the same.
func (ad *Admin) CancelMoves(ctx context.Context, moves []Move) (errs error) {
	for _, m := range moves {
		withdrawn, err := ad.withdraw(ctx, m)
		if err == nil && !withdrawn && m.object != "" {
			cancel := client.Patch(client.Fields{"spec": client.Fields{"cancel": true}})
			_, err = ad.cluster.Moves(m.home).Patch(ctx, m.object, types.MergePatchType, cancel, metav1.PatchOptions{})
			err = client.Failure(err, "cancel VolumeMove "+m.object)
		}
		errs = errors.Join(errs, err)
	}
	return errs
}

// withdraw removes the annotations that ask for a move, which may be on its other claims. It reports whether that ends the move.
func (ad *Admin) withdraw(ctx context.Context, m Move) (withdrawn bool, err error) {
	claims, err := ad.cluster.API.CoreV1().PersistentVolumeClaims(m.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return false, fmt.Errorf("list claims: %w", err)
	}
	for n := range claims.Items {
		c := model.ClaimOf(&claims.Items[n])
		sameMove := c.UID == m.uid || (m.object != "" && c.Move().Status.Move == m.object)
		if !sameMove || c.Move().Request == "" {
			continue
		}
		if err := ad.live().Annotate(ctx, c.Subject(), client.Fields{names.MoveTo: nil}); err != nil {
			return false, err
		}
		withdrawn = true
	}
	object, _ := ad.objectOf(ctx, m) // Someone who may not read it may not cancel it either.
	return withdrawn && object == nil, nil
}

// objectOf returns a move's VolumeMove, or nil if that is not known.
func (ad *Admin) objectOf(ctx context.Context, m Move) (*v1alpha1.VolumeMove, error) {
	if m.object == "" {
		return nil, nil
	}
	object, err := client.Get(ctx, ad.cluster.Moves(m.home), m.object)
	if apierrors.IsForbidden(err) {
		return nil, nil
	}
	return object, err
}

// RefreshMoves brings the moves that have not ended up to date.
func (ad *Admin) RefreshMoves(ctx context.Context, moves []Move) error {
	for n, m := range moves {
		if m.Ended() {
			continue
		}
		leader := m
		if l := slices.IndexFunc(moves, func(other Move) bool { return other.Namespace == m.Namespace && other.Claim == m.leader }); l >= 0 {
			leader = moves[l]
		}
		now, err := ad.refreshed(ctx, leader)
		if err != nil {
			return err
		}
		now.Namespace, now.Claim = m.Namespace, m.Claim
		now.From = cmp.Or(m.From, now.From)
		now.To = cmp.Or(now.To, m.To)
		moves[n].Move = now
	}
	return nil
}

// refreshed reads the VolumeMove or, failing that, what the claim shows of it.
func (ad *Admin) refreshed(ctx context.Context, m Move) (survey.Move, error) {
	object, err := ad.objectOf(ctx, m)
	if err != nil {
		return m.Move, err
	}
	if object != nil {
		s := object.Status
		return survey.Move{
			From: s.From, To: s.To, Phase: string(cmp.Or(s.Phase, v1alpha1.Queued)), Message: s.Message,
			Bytes: s.Progress.Bytes, TotalBytes: s.Progress.TotalBytes, BytesPerSecond: s.Progress.BytesPerSecond,
			ExpectedDowntime: s.ExpectedDowntime, Downtime: ptr.Deref(s.Downtime, metav1.Duration{}),
		}, nil
	}
	c, err := ad.live().Claim(ctx, m.ref())
	switch {
	case err != nil:
		return m.Move, err
	case c == nil:
		return survey.Move{Phase: string(v1alpha1.Canceled), Message: "the claim was deleted"}, nil
	case c.Move() != model.Move{}:
		return survey.MoveOf(c), nil
	}
	// Without a request the status is gone, and only the volume's place says how it ended.
	pv, err := ad.live().PV(ctx, c.Volume)
	if pv != nil && model.VolumeOf(pv).Creator == m.To && m.From != m.To {
		return survey.Move{Phase: string(v1alpha1.Done)}, nil
	}
	return survey.Move{Phase: string(v1alpha1.Canceled)}, err
}
