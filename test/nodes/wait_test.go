//go:build nodes

package nodes

import (
	"context"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	pollInterval = 200 * time.Millisecond
	// patience is far more than any step needs, as the host may be busy.
	patience = 3 * time.Minute
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// eventually waits until probe has no objection.
func eventually(t testing.TB, what string, probe func() error) {
	t.Helper()
	eventuallyWithin(t, patience, what, probe)
}

func eventuallyWithin(t testing.TB, limit time.Duration, what string, probe func() error) {
	t.Helper()
	var objection error
	if err := wait.PollUntilContextTimeout(t.Context(), pollInterval, limit, true, func(context.Context) (bool, error) {
		objection = probe()
		return objection == nil, nil
	}); err != nil {
		t.Fatalf("Gave up waiting until %s: %v", what, objection)
	}
}
