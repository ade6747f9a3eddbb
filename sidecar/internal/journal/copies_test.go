package journal

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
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

func TestOnlyNewCopiesAreRefusedAtTheLimit(t *testing.T) {
	w := newWorld(t, setup{})
	for i := range maxCopies {
		pv := w.a.plan.PV.DeepCopy()
		pv.Name = fmt.Sprint("other", i)
		w.a.journal.open.Set(pv.Name, Entry{Record: Record{Plan: volume.Plan{PV: pv}, State: Copy}})
	}
	if err := w.a.makeCopy(); !errors.Is(err, ErrNoRoom) || !strings.Contains(err.Error(), "1000 every-node volumes") {
		t.Fatalf("one too many returned %v", err)
	}
	if w.a.record != nil || w.a.volume != nil {
		t.Fatalf("the refusal left record %s and volume %v", w.a.record, w.a.volume)
	}

	w.a.journal.open.Delete("other0")
	must(t, w.a.makeCopy())
	w.a.volume = nil
	must(t, w.a.makeCopy())
	if w.a.volume == nil {
		t.Error("a copy that vanished was not made again")
	}
}
