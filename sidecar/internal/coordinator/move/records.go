package move

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// recordKey is where a ConfigMap has a move.
const recordKey = "move.json"

// records is the ledger of moves that have no VolumeMove, and are only brought to an end. Each is a ConfigMap with its try's name.
// Version 1 is from before there were VolumeMoves. Version 2 is that once we have taken it up, or a try whose VolumeMove was removed by force.
type records struct {
	api    client.Store[corev1.ConfigMap]
	driver string
}

type record struct {
	Version int                       `json:"version"`
	Status  v1alpha1.VolumeMoveStatus `json:"status"`
}

type recordV1 struct {
	v1alpha1.Try
	Phase v1alpha1.Phase `json:"phase"`
	To    string         `json:"to"`
}

var errDamaged = errors.New("it cannot be read")

func (r records) get(ctx context.Context, name string) (*v1alpha1.VolumeMove, error) {
	object, err := client.Get(ctx, r.api, name)
	if object == nil {
		return nil, err
	}
	status, err := decodeRecord(object.Name, []byte(object.Data[recordKey]))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errDamaged, err)
	}
	return &v1alpha1.VolumeMove{ObjectMeta: object.ObjectMeta, Status: status}, nil
}

func decodeRecord(name string, data []byte) (status v1alpha1.VolumeMoveStatus, err error) {
	var current record
	if err := json.Unmarshal(data, &current); err != nil {
		return status, err
	}
	if current.Version == 2 {
		return current.Status, nil
	}
	if current.Version != 1 {
		return status, fmt.Errorf("it has format %d, and this release knows only 1 and 2", current.Version)
	}
	var old recordV1
	if err := json.Unmarshal(data, &old); err != nil {
		return status, err
	}
	old.Name = name
	if old.Phase.UnderWay() && steps[old.Phase] != nil && !old.Phase.Committed() && old.Phase != v1alpha1.Reverting {
		old.Phase = v1alpha1.Reverting
		old.Outcome, old.Why = v1alpha1.Queued, "the coordinator was upgraded"
	}
	return v1alpha1.VolumeMoveStatus{Phase: old.Phase, To: old.To, AdvancedAt: now(), Try: &old.Try}, nil
}

func configMapOf(move *v1alpha1.VolumeMove) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: move.ObjectMeta, Data: map[string]string{recordKey: string(client.Patch(record{2, move.Status}))}}
}

func (r records) save(ctx context.Context, move *v1alpha1.VolumeMove) error {
	stored, err := r.api.Update(ctx, configMapOf(move), metav1.UpdateOptions{})
	if err != nil {
		return err
	}
	move.ObjectMeta = stored.ObjectMeta
	return nil
}

func (r records) close(ctx context.Context, move *v1alpha1.VolumeMove) error {
	move.Finalizers = withoutFinalizer(move.Finalizers)
	if err := r.save(ctx, move); err != nil {
		return err
	}
	return client.Delete(ctx, r.api, move.Name)
}

// undoFence writes a record that gives a claim its PV back, from the note on that PV.
func (r records) undoFence(ctx context.Context, pv *corev1.PersistentVolume) error {
	seen, n := model.VolumeOf(pv), noteOf(pv)
	before := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: pv.Name, UID: pv.UID, Labels: pv.Labels, Annotations: pv.Annotations}, Spec: pv.Spec,
	}
	before.Spec.ClaimRef = n.Claim
	before.Spec.NodeAffinity = cmp.Or(n.Affinity, pv.Spec.NodeAffinity)
	move := &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{
		Name: seen.MovedBy(), Labels: map[string]string{names.DriverLabel: r.driver, names.MovedBy: seen.MovedBy()}, Finalizers: []string{names.MoveFinalizer},
	}}
	move.Status = v1alpha1.VolumeMoveStatus{Phase: v1alpha1.Reverting, To: cmp.Or(seen.Creator, "unknown"), AdvancedAt: now(), Try: &v1alpha1.Try{
		Name: seen.MovedBy(), Fenced: true, Outcome: v1alpha1.Canceled, Why: "it was removed by force",
		Volumes: []v1alpha1.Volume{{Claim: n.Claim, From: seen.Creator, Original: before}},
	}}
	return client.Create(ctx, r.api, configMapOf(move))
}
