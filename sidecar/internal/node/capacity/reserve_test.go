package capacity

import (
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

func TestReserveIsKeptOutOfTheOffer(t *testing.T) {
	thick, shared := csiclient.Capacity{Available: 600}, csiclient.Capacity{Available: 600, MaxVolume: new(int64(2000))}
	for _, c := range []struct {
		reserve string
		pool    csiclient.Capacity
		want    int64
	}{
		{"", thick, 600}, {"0", shared, 600}, {"100", thick, 500}, {"1Ki", thick, 0}, {"10E", thick, 0},
		{"10%", thick, 500}, {" 10 % ", shared, 400}, {"0.5%", shared, 590},
		{"100", csiclient.Capacity{Available: 600, MaxVolume: new(int64(50))}, 50},
	} {
		reserve, err := ParseReserve(c.reserve)
		if got, _ := reserve.offer(c.pool, 400).Limit(); err != nil || got != c.want {
			t.Errorf("%q: offers %d, want %d; %v", c.reserve, got, c.want, err)
		}
	}
}

func TestReservesThatMakeNoSenseAreRefused(t *testing.T) {
	for _, text := range []string{"-1Gi", "100%", "-5%", "NaN%", "%", "10GB", "10gi", "500m", "0.1", "1,5Gi"} {
		if _, err := ParseReserve(text); err == nil {
			t.Errorf("%q passed", text)
		}
	}
}

func TestLabelGoesWhenNothingUsefulIsLeftOrCapacityIsIgnored(t *testing.T) {
	roomy := classState{}.after(free(1<<30), epoch, grace)
	for name, c := range map[string]struct {
		sample
		want bool
	}{
		"56Ki left":               {free(56 << 10), false},
		"an honest refusal":       {refusing(free(1<<30), 2<<30), true},
		"a refusal nobody heeded": {sample{space: model.FreeSpace{Free: new(int64(1 << 30))}, refused: 2 << 30}, false},
		"backing off":             {sample{space: roomy.space, backingOff: true}, false},
	} {
		later := c.sample
		later.refused, later.tracked = 0, true
		if got := roomy.after(c.sample, epoch, grace).after(later, epoch.Add(emptyHoldDown), grace).hasCapacity; got != c.want {
			t.Errorf("%s: room is %t", name, got)
		}
	}
}
