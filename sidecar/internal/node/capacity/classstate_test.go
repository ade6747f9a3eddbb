package capacity

import (
	"testing"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

const grace = 30 * time.Second

var epoch = time.Unix(1_000_000, 0)

func free(bytes int64) sample { return sample{space: model.FreeSpace{Free: &bytes}, tracked: true} }

func refusing(s sample, size int64) sample {
	s.refused = size
	return s
}

func limit(r classState) int64 {
	bytes, _ := r.advertised().Limit()
	return bytes
}

func TestPenaltyGrowsWhileTheNodeKeepsRefusing(t *testing.T) {
	r, now := classState{}, epoch
	for _, minutes := range []time.Duration{1, 2, 4, 8, 16, 16} {
		r = r.after(refusing(free(100), 10), now, grace).after(refusing(free(100), 20), now, grace)
		if wait := r.nextLook(now, time.Hour, grace); limit(r) != 9 || wait != minutes*time.Minute {
			t.Fatalf("advertises %d for %s, want 9 for %d minutes", limit(r), wait, minutes)
		}
		now = now.Add(minutes * time.Minute)
		if r = r.after(free(100), now, grace); limit(r) != 100 {
			t.Fatalf("advertises %d after the penalty", limit(r))
		}
	}
	now = now.Add(time.Hour)
	if r = r.after(refusing(free(100), 10), now, grace); r.backoff != time.Minute {
		t.Errorf("after a quiet hour the penalty is %s", r.backoff)
	}
}

func TestHonestRefusalHidesNoSpaceThatIsFreedLater(t *testing.T) {
	if r := (classState{}).after(refusing(free(5), 10), epoch, grace).after(free(50), epoch, grace); limit(r) != 50 {
		t.Errorf("advertises %d", limit(r))
	}
}

func TestDriverWithoutCapacityIsLimitedByItsRefusals(t *testing.T) {
	if r := (classState{}).after(refusing(sample{tracked: true}, 10), epoch, grace); limit(r) != 9 || r.advertised().Free != nil {
		t.Errorf("advertises %+v", r.advertised())
	}
}

func TestLastFigureStandsForTheGrace(t *testing.T) {
	r := classState{}.after(free(1<<30), epoch, grace).after(sample{failingSince: epoch}, epoch.Add(grace/2), grace)
	if limit(r) != 1<<30 || !r.hasCapacity {
		t.Errorf("within the grace: %+v", r)
	}
	later := epoch.Add(grace)
	if r = r.after(sample{failingSince: later}, later, grace); limit(r) != 0 {
		t.Errorf("after the grace it advertises %d", limit(r))
	}
}

func TestOnlyGainsAndLargeDropsAreNews(t *testing.T) {
	for bytes, want := range map[int64]bool{801: true, 800: false, 700: false, 699: true} {
		if got := (classState{announced: 800}).after(free(bytes), epoch, grace).isNews(); got != want {
			t.Errorf("from 800 to %d: news is %t", bytes, got)
		}
	}
}
