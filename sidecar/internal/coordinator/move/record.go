package move

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	utilrand "k8s.io/apimachinery/pkg/util/rand"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	recordVersion = 1
	recordKey     = "move.json"
)

// A Record is all the state of one move. It is a ConfigMap in our namespace, and every write of it is conditional.
type Record struct {
	Version int             `json:"version"`
	Phase   model.MovePhase `json:"phase"`
	To      string          `json:"to"`
	Volumes []*Volume       `json:"volumes"`
	// Attempt numbers the passes, so that no pod of an earlier one can pass for this one's. Failures counts those that failed.
	Attempt  int `json:"attempt"`
	Failures int `json:"failures,omitempty"`
	// Fenced says that the PVs may have been taken from their claims.
	Fenced bool `json:"fenced,omitempty"`
	// Outcome and Why are what the claims are told at the end. MoveQueued has the move tried again.
	Outcome model.MovePhase `json:"outcome,omitempty"`
	Why     string          `json:"why,omitempty"`

	object *corev1.ConfigMap
	// damage says why the record cannot be read, if that is so.
	damage error
}

// A Volume is one claim's part in a move.
type Volume struct {
	Claim *corev1.ObjectReference `json:"claim"`
	From  string                  `json:"from"`
	// Request is the claim's annotation when the move began. Asked is false for a claim that only goes along.
	Request string `json:"request,omitempty"`
	Asked   bool   `json:"asked,omitempty"`
	Block   bool   `json:"block,omitempty"`
	// OnePass volumes are not copied while the workload runs.
	OnePass bool `json:"onePass,omitempty"`
	// Retain is the policy of a claim that has no PV yet.
	Retain bool `json:"retain,omitempty"`
	// Original is the claim's PV when the move began. It is nil for a clone or restore that is moved before it binds.
	Original *corev1.PersistentVolume `json:"original,omitempty"`
	// Target names the new volume's own PV, once that is bound.
	Target string `json:"target,omitempty"`
	// Next is the claim's new PV, from the commit on.
	Next *corev1.PersistentVolume `json:"next,omitempty"`
}

func newRecord(driver, to string, volumes []*Volume) *Record {
	name := "move-" + utilrand.String(10)
	return &Record{Version: recordVersion, Phase: model.MovePreparing, To: to, Volumes: volumes, object: &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
		Name: name, Labels: map[string]string{names.DriverLabel: driver, names.MovedBy: name}, Finalizers: []string{names.MoveFinalizer},
	}}}
}

func recordOf(object *corev1.ConfigMap) *Record {
	r := &Record{object: object}
	err := json.Unmarshal([]byte(object.Data[recordKey]), r)
	if err = cmp.Or(err, r.validate()); err != nil {
		return &Record{object: object, damage: fmt.Errorf("the record of move %s cannot be read: %w", object.Name, err)}
	}
	return r
}

func (r *Record) validate() error {
	incomplete := func(v *Volume) bool {
		return v == nil || v.Claim == nil || (v.Original != nil && v.Original.Spec.CSI == nil) || (r.committed() && v.Next == nil)
	}
	switch {
	case r.Version != recordVersion:
		return fmt.Errorf("it has format %d, and this release knows only %d", r.Version, recordVersion)
	case steps[r.Phase] == nil:
		return fmt.Errorf("its phase %q is unknown", r.Phase)
	case r.To == "" || len(r.Volumes) == 0 || slices.ContainsFunc(r.Volumes, incomplete):
		return errors.New("it is incomplete")
	}
	return nil
}

func (r *Record) encode() *corev1.ConfigMap {
	data, _ := json.Marshal(r) // Plain API types always encode.
	object := r.object.DeepCopy()
	object.Data = map[string]string{recordKey: string(data)}
	return object
}

// Name names the record, and starts the names of all that the move creates.
func (r *Record) Name() string { return r.object.Name }

func (r *Record) committed() bool {
	return r.Phase == model.MoveSwitching || r.Phase == model.MoveRetiring
}

func (r *Record) claimKeys() (keys []string) {
	for _, v := range r.Volumes {
		keys = append(keys, v.claimKey())
	}
	return keys
}

func (r *Record) nodes() []string {
	nodes := sets.New(r.To)
	for _, v := range r.Volumes {
		nodes.Insert(v.From)
	}
	return sets.List(nodes)
}

func (v *Volume) claimKey() string { return cache.Key(v.Claim.Namespace, v.Claim.Name) }
