package nudge

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

func TestNudgesAreFewAndKeepOutOfTheSchedulersWay(t *testing.T) {
	const s = time.Second
	for name, c := range map[string]struct {
		// The pod's status is before until 5s have passed, and then after.
		before, after Status
		backlog       time.Duration
		want          []time.Duration
	}{
		"the pod stays set aside":  {SetAside, SetAside, 0, []time.Duration{2 * s, 6 * s, 14 * s}},
		"the first nudge works":    {SetAside, Done, 0, []time.Duration{2 * s}},
		"the scheduler is at work": {Busy, Done, 0, nil},
		"and then gives up":        {Busy, SetAside, 0, []time.Duration{6 * s, 10 * s, 18 * s}},
		"it has a backlog":         {SetAside, Done, 10 * s, nil},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				start, claim := time.Now(), &model.Claim{Name: "data"}
				var got []time.Duration
				n := New(Options{
					Claim: func(string) *model.Claim { return claim },
					Status: func(*model.Claim) Status {
						return map[bool]Status{true: c.before, false: c.after}[time.Since(start) < 5*s]
					},
					Backlog: func(string) time.Duration { return c.backlog },
					Write: func(context.Context, *model.Claim) (bool, error) {
						got = append(got, time.Since(start))
						return true, nil
					},
				})
				n.Follow(claim)
				ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
				defer cancel()
				if n.Run(ctx); !slices.Equal(got, c.want) || n.Follows(claim) {
					t.Errorf("nudged at %v, want %v; still followed: %t", got, c.want, n.Follows(claim))
				}
			})
		})
	}
}
