package everynode

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// A node decides what became of a PV that is gone from what it saw, and from what the others saw.
func TestHowAPVEnded(t *testing.T) {
	const deleted, retained = corev1.PersistentVolumeReclaimDelete, corev1.PersistentVolumeReclaimRetain
	for name, want := range map[string]struct {
		recorded, seen corev1.PersistentVolumeReclaimPolicy
		witnessed      types.UID
		first, later   journal.Testimony
	}{
		"seen to go under Delete":        {recorded: deleted, seen: deleted, first: journal.Reclaimed, later: journal.Reclaimed},
		"seen to go under Retain":        {recorded: deleted, seen: retained, first: journal.Pending, later: journal.Unwitnessed},
		"missed":                         {recorded: deleted, first: journal.Pending, later: journal.Unwitnessed},
		"missed, and recorded as Retain": {recorded: retained, first: journal.Unwitnessed, later: journal.Unwitnessed},
		"missed, but another saw it":     {recorded: deleted, witnessed: "cache", first: journal.Reclaimed, later: journal.Reclaimed},
		"another saw some other PV go":   {recorded: deleted, witnessed: "other", first: journal.Pending, later: journal.Unwitnessed},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				k := &Keeper{Options: Options{
					Local:   state.New(state.Options{API: c.API, Watch: c.API}),
					Journal: journal.New(journal.Options{Inventory: journal.NewInventory("")}),
					Reports: func(context.Context) ([]model.Report, error) {
						return []model.Report{{DeletedCopies: []types.UID{want.witnessed}}}, nil
					},
				}}
				_, pv := fakecluster.Bound("cache", "a")
				pv.Annotations[names.EveryNode], pv.Spec.PersistentVolumeReclaimPolicy = "true", want.recorded
				var record journal.Entry
				record.PV = pv.DeepCopy()
				if want.seen != "" {
					pv.Spec.PersistentVolumeReclaimPolicy, pv.Status.Phase, pv.DeletionTimestamp = want.seen, corev1.VolumeReleased, new(metav1.Now())
					k.noteEnding(state.VolumeOf(pv))
				}
				for _, testimony := range []journal.Testimony{want.first, want.later} {
					if got, err := k.ending(t.Context(), record); err != nil || got != testimony {
						t.Fatalf("got %v, %v; want %v", got, err, testimony)
					}
					c.Pass(witnessWait)
				}
			})
		})
	}
}
