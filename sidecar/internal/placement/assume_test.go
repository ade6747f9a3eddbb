package placement

import (
	"testing"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

func TestReservationHoldsUntilTheNodeAccountsForIt(t *testing.T) {
	placed := &model.Claim{UID: "1", ResourceVersion: "1", Class: "fast", Bytes: 5}
	now := time.Unix(0, 0)
	var (
		bind = func(a *AssumeCache) {
			a.ClaimChanged("1", &model.Claim{UID: "1", ResourceVersion: "3", Selected: "a", Volume: "pv"})
		}
		measure  = func(a *AssumeCache) { a.Measured("a") }
		expire   = func(a *AssumeCache) { a.Expire(now.Add(ReservationTime)) }
		staleOne = func(a *AssumeCache) { a.ClaimChanged("1", placed) }
	)
	type steps = []func(*AssumeCache)
	for name, c := range map[string]struct {
		steps steps
		held  int64
	}{
		"joined by a move":           {steps{func(a *AssumeCache) { a.Expect([]Arrival{{Claim: "n/c", Node: "a", Class: "fast", Bytes: 2}}) }}, 7},
		"just placed":                {steps{func(a *AssumeCache) { a.Expire(now.Add(ReservationTime - 1)) }}, 5},
		"placed twice":               {steps{func(a *AssumeCache) { a.Reserve(placed, "a", now) }}, 5},
		"seen from before the write": {steps{staleOne}, 5},
		"measured but not bound":     {steps{measure}, 5},
		"bound but not measured":     {steps{bind, expire}, 5},
		"bound, then measured":       {steps{bind, measure}, 0},
		"measured, then bound":       {steps{measure, bind}, 0},
		"pending for too long":       {steps{expire}, 0},
		"deleted":                    {steps{func(a *AssumeCache) { a.ClaimChanged("1", nil) }}, 0},
		"rescheduled":                {steps{func(a *AssumeCache) { a.ClaimChanged("1", &model.Claim{UID: "1", ResourceVersion: "3"}) }}, 0},
	} {
		a := &AssumeCache{}
		a.Reserve(placed, "a", now)
		for _, step := range c.steps {
			step(a)
		}
		if got := a.On("a"); got.Bytes != c.held || got.ByClass["fast"] != c.held {
			t.Errorf("%s: the node is assumed to hold %+v, want %d bytes", name, got, c.held)
		}
	}
}
