package journal

import (
	"context"
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// A scene is node a's gate, with what it can learn of the cluster.
type scene struct {
	Cluster
	Driver
	journal *Journal

	claim *model.Claim
	// own is the claim's PV, for which a move's own PV stands.
	own       *corev1.PersistentVolume
	held      owner.Owner
	snapshots int
	trouble   string
	peersErr  error
	deleted   bool
}

func (s *scene) Claim(context.Context, *corev1.ObjectReference) (*model.Claim, error) {
	return s.claim, nil
}
func (s *scene) PV(context.Context, string) (*corev1.PersistentVolume, error) { return s.own, nil }
func (s *scene) Snapshots(context.Context, *model.Volume) (int, error)        { return s.snapshots, nil }

func (s *scene) Trouble(context.Context, *model.Volume, *model.Volume) (string, error) {
	return s.trouble, s.peersErr
}

func (s *scene) Delete(context.Context, string, map[string]string) error {
	s.deleted = true
	return nil
}

func (s *scene) remember(pv *corev1.PersistentVolume) {
	_ = s.journal.Inventory.Remember("a", pv) // In memory, it cannot fail.
}

// boundPV returns the PV of claim shop/data, whose volume has an ID on a node.
func boundPV(node, id string, created int64) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: "data", UID: "data", CreationTimestamp: metav1.Unix(created, 0),
			Annotations: map[string]string{names.ProvisionedBy: "d", names.WasBound: "data"},
		},
		Spec: corev1.PersistentVolumeSpec{
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			ClaimRef:                      &corev1.ObjectReference{Namespace: "shop", Name: "data"},
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: "d", VolumeHandle: id, VolumeAttributes: map[string]string{names.ProvisionerIdentity: "1-1-d-" + node},
			}},
		},
		Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeBound},
	}
}

// movePV returns a move's own PV for volume "id" on node a.
func movePV(suffix string, created int64) *corev1.PersistentVolume {
	pv := boundPV("a", "id", created)
	pv.Name = names.MovePrefix + "1" + suffix
	pv.Spec.ClaimRef.Name = pv.Name
	pv.Annotations[names.StandsFor] = "data"
	return pv
}

// A gateCase changes a scene and its Released PV. want is part of the reason for keeping the volume, or "" if that is deleted.
type gateCase struct {
	change func(*scene, *corev1.PersistentVolume)
	want   string
}

func (c gateCase) check(t *testing.T, name string, pv *corev1.PersistentVolume) {
	t.Helper()
	s := &scene{own: boundPV("b", "new", 20), held: owner.Owner{Node: "a"}}
	s.journal = New(Options{
		Node: "a", Inventory: NewInventory(""), Cluster: s, Driver: s, Peers: s,
		Labels: func() map[string]string { return nil },
		PVsOf:  func(string) []*model.Volume { return nil },
	})
	pv.Status.Phase = corev1.VolumeReleased
	if c.change != nil {
		c.change(s, pv)
	}
	err := s.journal.Reclaim(t.Context(), pv, s.held, nil)
	if s.deleted != (c.want == "") || (err == nil) != s.deleted {
		t.Errorf("%s: deleted is %t, with error %v", name, s.deleted, err)
	} else if err != nil && !strings.Contains(err.Error(), c.want) {
		t.Errorf("%s: got %q, want %q", name, err, c.want)
	}
}

func TestGateDoubtsWhereAPVCameFrom(t *testing.T) {
	type pv = corev1.PersistentVolume
	for name, c := range map[string]gateCase{
		"an original":                {},
		"no sign that it was bound":  {func(_ *scene, pv *pv) { pv.UID = "restored" }, "nothing shows"},
		"but it is remembered":       {func(s *scene, pv *pv) { pv.UID = "restored"; s.remember(pv) }, ""},
		"another one is remembered":  {func(s *scene, pv *pv) { s.remember(pv); pv.UID = "restored" }, "had the UID data"},
		"but it replaces that":       {func(s *scene, pv *pv) { s.remember(pv); pv.UID = "new"; pv.Annotations[names.Replaces] = "data" }, ""},
		"another node wrote it":      {func(s *scene, _ *pv) { s.held.Disputed = true }, "has never known it"},
		"but this one has served it": {func(s *scene, pv *pv) { s.held.Disputed = true; s.remember(pv) }, ""},
		"an admin confirms":          {func(_ *scene, pv *pv) { pv.UID = "restored"; pv.Annotations[names.ConfirmDelete] = "restored" }, ""},
		"for an earlier PV":          {func(_ *scene, pv *pv) { pv.UID = "restored"; pv.Annotations[names.ConfirmDelete] = "data" }, "nothing shows"},
	} {
		c.check(t, name, boundPV("a", "id", 10))
	}
}

func TestNotEvenAnAdminHasAVolumeInUseDeleted(t *testing.T) {
	type pv = corev1.PersistentVolume
	for name, c := range map[string]gateCase{
		"it is offered to new claims":   {func(_ *scene, pv *pv) { pv.Spec.ClaimRef = nil }, "offered to new claims"},
		"its claim is pending":          {func(s *scene, _ *pv) { s.claim = &model.Claim{} }, "about to be bound"},
		"its claim names it":            {func(s *scene, pv *pv) { s.claim = &model.Claim{Volume: pv.Name} }, "about to be bound"},
		"its claim has another PV":      {func(s *scene, _ *pv) { s.claim = &model.Claim{Volume: "other"} }, ""},
		"the claim's PV has the volume": {func(s *scene, _ *pv) { s.own = boundPV("a", "id", 20) }, "also the volume of PV data"},
		"or that ID on another node":    {func(s *scene, _ *pv) { s.own = boundPV("b", "id", 20) }, ""},
	} {
		confirmed := movePV(names.SourceSuffix, 10)
		confirmed.Annotations[names.ConfirmDelete] = string(confirmed.UID)
		c.check(t, name, confirmed)
	}
}

func TestGateKeepsWhatMayBeTheLastCopyOfAMovedVolume(t *testing.T) {
	type pv = corev1.PersistentVolume
	for name, c := range map[string]gateCase{
		"the new node vouches":       {},
		"the new node is in trouble": {func(s *scene, _ *pv) { s.trouble = "node is gone" }, "last copy of PV data, whose node is gone"},
		"it cannot be asked":         {func(s *scene, _ *pv) { s.peersErr = errors.New("no answer") }, "no answer"},
		"the claim's PV is gone":     {func(s *scene, _ *pv) { s.trouble = "node is gone"; s.own = nil }, ""},
		"the claim's PV is Released": {func(s *scene, _ *pv) { s.trouble = "node is gone"; s.own.Status.Phase = corev1.VolumeReleased }, ""},
		"it has snapshots":           {func(s *scene, _ *pv) { s.snapshots = 2 }, "2 snapshots may depend"},
		"the claim had it before":    {func(s *scene, _ *pv) { s.remember(boundPV("a", "id", 5)) }, ""},
		"the claim has had it since": {func(s *scene, _ *pv) { s.remember(boundPV("a", "id", 15)) }, "etcd may have been restored"},
	} {
		c.check(t, name, movePV(names.SourceSuffix, 10))
	}
}
