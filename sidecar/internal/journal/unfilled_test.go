package journal

import (
	"errors"
	"testing"
)

func TestWhatAFailedCloneLeftIsDeleted(t *testing.T) {
	for _, habit := range []habit{strict, lax, sourceFirst, roomFirst} {
		for _, failure := range []mishap{refuse, refuseAfter} {
			t.Run(string(habit)+", "+string(failure), func(t *testing.T) {
				w := newWorld(t, setup{clone: true, habit: habit})
				w.befall(map[step][]mishap{createVolume: {failure}})
				if _, err := w.a.create(); !errors.As(err, new(CreateError)) || w.a.volume != nil || w.a.record != nil {
					t.Fatalf("create returned %v, and left volume %v and record %s", err, w.a.volume, w.a.record)
				}
				w.calm()
			})
		}
	}
}

func TestFailedCloneThatCannotBeDeletedKeepsItsRecord(t *testing.T) {
	w := newWorld(t, setup{clone: true, habit: lax})
	w.befall(map[step][]mishap{createVolume: {refuseAfter}, deleteVolume: {refuse}})
	if _, err := w.a.create(); !errors.Is(err, ErrCleanup) || w.a.record == nil {
		t.Fatalf("create returned %v, and left record %s", err, w.a.record)
	}
	w.claim = nil
	w.a.restart()
	w.calm()
}

func TestFailedCloneNeverCostsAVolumeThatHasAPV(t *testing.T) {
	w := newWorld(t, setup{clone: true, habit: lax})
	_, _ = w.a.provision()
	w.a.restart() // The first attempt after that does not look for the PV.
	w.befall(map[step][]mishap{createVolume: {refuse}})
	if _, err := w.a.create(); !errors.Is(err, ErrPublished) || w.a.volume == nil {
		t.Fatalf("create returned %v, and left volume %v", err, w.a.volume)
	}
	w.calm()
}
