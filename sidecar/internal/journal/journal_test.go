package journal

import (
	"errors"
	"testing"
)

// These stories need too long a run of bad luck for the property test to be sure
// of finding them. The model asserts at every step, and calm at the end.

func TestFullDiskStopsCreateButNotDiscard(t *testing.T) {
	w := newWorld(t, setup{})
	w.a.diskFull = true
	if _, err := w.a.create(); !errors.As(err, new(WriteError)) || w.a.volume != nil {
		t.Fatalf("on a full disk, create returned %v and left volume %v", err, w.a.volume)
	}

	w.a.diskFull = false
	if _, err := w.a.create(); err != nil {
		t.Fatal(err)
	}
	w.a.diskFull, w.claim = true, nil
	if result, err := w.a.reconcile(); result != Discarded || err != nil || w.a.volume != nil {
		t.Errorf("on a full disk, settle returned %v, %v and left volume %v", result, err, w.a.volume)
	}
}

func TestCrashInDiscardOnFullDiskPublishesNothing(t *testing.T) {
	for name, script := range map[string]map[step][]mishap{
		"the PV was refused":               {writePV: {refuse}, deleteVolume: {crashAfter}},
		"the record seemed not to be made": {putRecord: {none, failAfter}, deleteVolume: {crashAfter}},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, setup{})
			w.befall(script)
			_, _ = w.a.provision()
			w.a.diskFull = true
			w.move("b")
			_, _ = w.a.reconcile()
			w.a.restart()
			w.calm()
		})
	}
}

func TestEmptyStandInForCloneIsDeletedAndNeverPublished(t *testing.T) {
	for _, habit := range []habit{strict, lax, sourceFirst} {
		t.Run(string(habit), func(t *testing.T) {
			w := newWorld(t, setup{clone: true, habit: habit})
			w.befall(map[step][]mishap{createVolume: {failBefore, none, crashAfter}})
			_, _ = w.a.provision()
			w.sourceGone = true
			w.move("")
			_, _ = w.a.reconcile()
			w.move("a")
			w.calm()
		})
	}
}

func TestRecordThatMayBeGoneIsWrittenAgain(t *testing.T) {
	w := newWorld(t, setup{})
	w.befall(map[step][]mishap{createVolume: {refuse, crashAfter}, removeRecord: {failAfter}})
	_, _ = w.a.provision()
	_, _ = w.a.provision()
	w.claim = nil
	w.calm()
}

func TestLoserDeletesItsVolumeWhenWinnerGoesBetweenTwoReads(t *testing.T) {
	w := newWorld(t, setup{})
	_, _ = w.a.create()
	w.move("b")
	_, _ = w.b.provision()
	w.bind()

	reads := 0
	w.luck = func(*fakeNode, step) mishap {
		if reads++; reads == 2 {
			w.claim = nil
			w.reclaim()
		}
		return none
	}
	if result, err := w.a.reconcile(); result != Discarded || err != nil {
		t.Errorf("settle returned %v, %v; want the volume discarded", result, err)
	}
}

func TestBoundVolumeIsKeptWhenItsPVIsForcedOut(t *testing.T) {
	w := newWorld(t, setup{})
	w.befall(map[step][]mishap{writePV: {crashAfter}})
	_, _ = w.a.provision()
	w.bind()
	w.pv = nil
	if result, err := w.a.reconcile(); result != Kept || err != nil || w.a.volume == nil {
		t.Errorf("settle returned %v, %v and left volume %v; want it kept", result, err, w.a.volume)
	}
}

func TestNewerRecordBlocksItsVolume(t *testing.T) {
	w := newWorld(t, setup{})
	w.a.journal.Found.Newer = []string{volumeName}
	if _, err := w.a.create(); err == nil || w.a.record != nil || w.a.volume != nil {
		t.Errorf("create returned %v, and left record %s and volume %v", err, w.a.record, w.a.volume)
	}
}

func TestOnlyAFirstAttemptUnderDeleteDoesWithoutReadingThePV(t *testing.T) {
	for _, c := range []struct {
		name                     string
		retain, restart, shorten bool
		refused                  bool
	}{
		{name: "a second attempt", refused: true},
		{name: "a first attempt under Retain", retain: true, restart: true, refused: true},
		{name: "a first attempt with a shortened name", restart: true, shorten: true, refused: true},
		{name: "a first attempt under Delete", restart: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := newWorld(t, setup{retain: c.retain})
			if c.shorten {
				w.a.plan.PV.Spec.ClaimRef.UID += "5678"
			}
			_, _ = w.a.provision()
			if c.restart {
				w.a.restart()
			}
			if _, err := w.a.create(); errors.Is(err, ErrPublished) != c.refused {
				t.Errorf("with its PV in place, create returned %v", err)
			}
			// Either way, the volume survives all that could have it discarded.
			w.bind()
			w.a.restart()
			_, _ = w.a.abandon()
			w.calm()
		})
	}
}
