package journal

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

func (n *fakeNode) makeCopy() error {
	_, err := n.call(func(ctx context.Context) (Result, error) {
		_, err := n.journal.MakeCopy(ctx, n.plan)
		return StillOpen, err
	})
	return err
}

func (n *fakeNode) reconcileCopy(testimony Testimony) (Result, error) {
	return n.call(func(ctx context.Context) (Result, error) {
		return n.journal.ReconcileCopy(ctx, volumeName, func(Entry) (Testimony, error) { return testimony, nil })
	})
}

// The driver's model fails the test if it is asked to delete a copy that is in use or retained.
func TestNoCopyIsLeakedOrLost(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := &copyStory{story: newStory(t, setup{retain: rapid.Bool().Draw(t, "retain"), stableIDs: true, habit: draw(t, "habit", strict, roomFirst)})}
		s.claim.EveryNode = true
		s.tell(s.copyEvent)

		s.befall(nil)
		s.release()
		s.endPV()
		for _, n := range s.nodes() {
			n.diskFull, n.noRoom, n.readOnly = false, false, false
			n.restart()
			if _, err := n.reconcileCopy(s.ending); err != nil || n.record != nil {
				t.Fatalf("%s is left with record %s: %v", n.name, n.record, err)
			}
			if n.volume != nil && s.ending == Reclaimed && !n.forgot && !s.missed {
				t.Fatalf("%s has leaked its copy", n.name)
			}
		}
	})
}

// A copyStory is about an every-node volume.
type copyStory struct {
	*story
	// ending is what a witness would say of the PV, and missed that a node has found no witness.
	ending Testimony
	missed bool
}

func (s *copyStory) copyEvent() {
	n := s.drawNode()
	switch event := draw(s.t, "event", append([]string{
		"make", "make", "settle", "settle", "settle unwitnessed", "publish", "publish", "release", "end PV", "restart", "fill or free disk", "fill or free pool",
	}, s.hazards...)...); {
	case event == "release":
		s.release()
	case event == "end PV":
		s.endPV()
	case event == "publish":
		s.publish(n)
	case n.busy:
	case event == "make" && s.claim != nil:
		_ = n.makeCopy() // Any step may fail.
	case event == "settle":
		_, _ = n.reconcileCopy(s.ending)
	case event == "settle unwitnessed":
		s.missed = true
		_, _ = n.reconcileCopy(Unwitnessed)
	default:
		s.change(n, event)
	}
}

// publish writes the PV for a copy that a node has made, and binds the claim.
func (s *copyStory) publish(n *fakeNode) {
	if e, _ := n.journal.Get(volumeName); e.Made && !n.busy && s.pv == nil && s.claim != nil && !s.a.busy && !s.b.busy {
		s.pv = e.PV.DeepCopy()
		s.pv.Annotations[names.EveryNode] = "true"
		s.bind()
		s.check()
	}
}

func (s *copyStory) release() {
	if s.claim = nil; s.pv != nil {
		s.pv = s.pv.DeepCopy()
		s.pv.Status.Phase = corev1.VolumeReleased
	}
}

func (s *copyStory) endPV() {
	if s.claim != nil || s.ending != Pending {
		return
	}
	if s.ending = Reclaimed; s.pv == nil || s.retains() {
		s.ending = Unwitnessed
	}
	s.pv = nil
}

func TestCopyIsDeletedAfterCrashInCreate(t *testing.T) {
	w := newWorld(t, setup{})
	w.befall(map[step][]mishap{createVolume: {crashAfter}})
	if err := w.a.makeCopy(); err == nil || w.a.volume == nil {
		t.Fatalf("the crash returned %v and left volume %v", err, w.a.volume)
	}
	w.claim = nil
	_, err := w.a.reconcileCopy(Reclaimed)
	must(t, err)
	w.a.checkTidy()
}

func TestCopyKeepsItsRecordAndPolicyUntilItsCallerDecides(t *testing.T) {
	w := newWorld(t, setup{})
	must(t, w.a.makeCopy())
	must(t, w.a.journal.SetPolicy(volumeName, corev1.PersistentVolumeReclaimRetain))
	w.claim = nil
	w.a.restart()
	_, err := w.a.reconcile()
	must(t, err)
	if e, open := w.a.journal.Get(volumeName); !open || e.Deletable() {
		t.Fatalf("after a restart the record is %+v", e)
	}

	_, err = w.a.reconcileCopy(Unwitnessed)
	must(t, err)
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
	if err := w.a.makeCopy(); !errors.Is(err, ErrNoCapacity) || !strings.Contains(err.Error(), "1000 every-node volumes") {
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
