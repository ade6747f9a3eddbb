package loop

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestResyncFindsMissedWorkButKeepsBackoffs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls := map[string]int{}
		l := New(func(_ context.Context, key string) (time.Duration, error) {
			if calls[key]++; key == "failing" {
				return 0, errors.New("no")
			}
			return 0, nil
		}, Options{RetryStart: time.Hour, RetryMax: time.Hour})
		l.Resync(func() []string { return []string{"missed", "failing"} })
		ctx, cancel := context.WithTimeout(t.Context(), 31*time.Second)
		defer cancel()
		if l.Run(ctx); calls["missed"] != 2 || calls["failing"] != 1 {
			t.Errorf("calls: %v", calls)
		}
	})
}
