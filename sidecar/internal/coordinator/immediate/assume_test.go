package immediate

import (
	"testing"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

func TestReservationHoldsUntilTheNodeAccountsForIt(t *testing.T) {
	placed := &model.Claim{UID: "1", ResourceVersion: "1", Class: "fast", Bytes: 5}
	now := time.Unix(0, 0)
	var (
		bind = func(a assumeCache) {
			a.claimChanged("1", &model.Claim{UID: "1", ResourceVersion: "3", Selected: "a", Volume: "pv"})
		}
		measure  = func(a assumeCache) { a.measured("a") }
		expire   = func(a assumeCache) { a.expire(now.Add(reservationTime)) }
		staleOne = func(a assumeCache) { a.claimChanged("1", placed) }
	)
	type steps = []func(assumeCache)
	for name, c := range map[string]struct {
		steps steps
		held  int64
	}{
		"just placed":                {steps{func(a assumeCache) { a.expire(now.Add(reservationTime - 1)) }}, 5},
		"placed twice":               {steps{func(a assumeCache) { a.reserve(placed, "a", now) }}, 5},
		"seen from before the write": {steps{staleOne}, 5},
		"measured but not bound":     {steps{measure}, 5},
		"bound but not measured":     {steps{bind, expire}, 5},
		"bound, then measured":       {steps{bind, measure}, 0},
		"measured, then bound":       {steps{measure, bind}, 0},
		"pending for too long":       {steps{expire}, 0},
		"deleted":                    {steps{func(a assumeCache) { a.claimChanged("1", nil) }}, 0},
		"rescheduled":                {steps{func(a assumeCache) { a.claimChanged("1", &model.Claim{UID: "1", ResourceVersion: "3"}) }}, 0},
	} {
		a := newAssumeCache()
		a.reserve(placed, "a", now)
		for _, step := range c.steps {
			step(a)
		}
		if got := a.assumed("a"); got.Bytes != c.held || got.ByClass["fast"] != c.held {
			t.Errorf("%s: the node is assumed to hold %+v, want %d bytes", name, got, c.held)
		}
	}
}
