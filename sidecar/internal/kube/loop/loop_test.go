package loop

import (
	"context"
	"errors"
	"slices"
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

func TestNamespacesTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var order []string
		l := New(func(_ context.Context, key string) (time.Duration, error) {
			order = append(order, key)
			return 0, nil
		}, Options{})
		for _, key := range []string{"loud/1", "loud/2", "loud/3", "quiet/1", "a-volume"} {
			l.Add(key)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if l.Run(ctx); !slices.Equal(order, []string{"loud/1", "quiet/1", "a-volume", "loud/2", "loud/3"}) {
			t.Errorf("order: %v", order)
		}
	})
}

func TestDamperSlowsAStepThatEventsKeepAskingFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, start := NewDamper(2, 4*time.Second), time.Now()
		var taken []time.Duration
		var l *Loop[string]
		l = New(func(_ context.Context, key string) (time.Duration, error) {
			if err := d.Check(key); err != nil {
				return 0, err
			}
			d.Count(key)
			taken = append(taken, time.Since(start)/time.Second)
			l.Add(key) // Somebody undoes it at once.
			return 0, nil
		}, Options{})
		l.Add("step")
		ctx, cancel := context.WithTimeout(t.Context(), 12*time.Second)
		defer cancel()
		if l.Run(ctx); !slices.Equal(taken, []time.Duration{0, 0, 1, 3, 7, 11}) {
			t.Errorf("taken at seconds %d", taken)
		}
		time.Sleep(8 * time.Second)
		if d.Count("step"); d.Check("step") != nil {
			t.Error("a step that had stopped is still slowed down")
		}
	})
}
