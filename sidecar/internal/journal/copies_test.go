package journal

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func (n *fakeNode) makeCopy() error {
	_, err := n.run(func(ctx context.Context) (Fate, error) {
		_, err := n.journal.MakeCopy(ctx, n.plan)
		return Unsettled, err
	})
	return err
}

func TestCopyIsDeletedAfterCrashInCreate(t *testing.T) {
	w := newWorld(t, setup{})
	w.befall(map[step][]mishap{createVolume: {crashAfter}})
	if err := w.a.makeCopy(); err == nil || w.a.volume == nil {
		t.Fatalf("the crash returned %v and left volume %v", err, w.a.volume)
	}
	must(t, w.a.journal.DeleteCopy(t.Context(), volumeName))
	w.a.checkTidy()
}

func TestCopyKeepsItsRecordAndPolicyUntilItsCallerDecides(t *testing.T) {
	w := newWorld(t, setup{})
	must(t, w.a.makeCopy())
	must(t, w.a.journal.SetPolicy(volumeName, corev1.PersistentVolumeReclaimRetain))
	w.claim = nil
	w.a.restart()
	_, err := w.a.settle()
	must(t, err)
	if e, open := w.a.journal.Get(volumeName); !open || e.Deletable() {
		t.Fatalf("after a restart the record is %+v", e)
	}

	must(t, w.a.journal.KeepCopy(volumeName))
	if w.a.record != nil || w.a.volume == nil {
		t.Errorf("keeping left record %s and volume %v", w.a.record, w.a.volume)
	}
}
