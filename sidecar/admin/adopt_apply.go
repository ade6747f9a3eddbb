package admin

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"golang.org/x/sync/errgroup"
)

// Adopt carries out a plan from PlanAdoptions, and calls done after each step. It
// can be interrupted at any point: a new plan then has whatever is left to do.
func (*Admin) Adopt(ctx context.Context, plan Adoption, done func(AdoptionStep)) error {
	var snapshots, volumes []AdoptionStep
	for _, step := range plan.Steps {
		if step.Action == RelabelSnapshot {
			snapshots = append(snapshots, step)
		} else if step.do != nil {
			volumes = append(volumes, step)
		}
	}
	// Snapshots go first: once the PVs are adopted, nothing tells the node's former names.
	if err := carryOut(ctx, snapshots, done); err != nil {
		return err
	}
	return carryOut(ctx, volumes, done)
}

func carryOut(ctx context.Context, steps []AdoptionStep, done func(AdoptionStep)) (errs error) {
	var workers errgroup.Group
	var mu sync.Mutex
	workers.SetLimit(16)
	for _, step := range steps {
		if ctx.Err() != nil {
			break
		}
		workers.Go(func() error {
			err := step.do(ctx)
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				errs = errors.Join(errs, err)
			} else {
				done(step)
			}
			return nil
		})
	}
	_ = workers.Wait() // The errors are in errs, so that one step's does not hide the others'.
	return cmp.Or(errs, ctx.Err())
}
