package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A CPU profile's length is fixed beforehand, so work is covered in slices,
// which go tool pprof merges when it is given several files.
const cpuSlice = "profile?seconds=3"

// A profiler fetches a path from a process that serves profiles.
type profiler func(ctx context.Context, path string) (string, error)

// profilers returns, with --profile, the processes that serve profiles, by the start of their files' names.
func (r *rig) profilers(ordinary, coordinator *cluster.Sidecar) map[string]profiler {
	if r.bench.profile == "" {
		return nil
	}
	stem := filepath.Join(r.bench.profile, r.bench.stamp())
	found := map[string]profiler{stem + "-apiserver": r.getFromAPIServer}
	for role, s := range map[string]*cluster.Sidecar{"ordinary": ordinary, "coordinator": coordinator} {
		if s != nil && s.Address != "" {
			found[stem+"-"+role] = s.Get
		}
	}
	return found
}

func (r *rig) getFromAPIServer(ctx context.Context, path string) (string, error) {
	body, err := r.api.CoreV1().RESTClient().Get().RequestURI(path).DoRaw(ctx)
	return string(body), err
}

// profiled runs work. With --profile, it saves the CPU profiles of that time and the heaps after it.
func (r *rig) profiled(ctx context.Context, ordinary, coordinator *cluster.Sidecar, work func() error) error {
	var g errgroup.Group
	var done atomic.Bool
	for stem, get := range r.profilers(ordinary, coordinator) {
		g.Go(func() (err error) {
			for slice := 1; err == nil && !done.Load(); slice++ {
				err = get.save(ctx, cpuSlice, fmt.Sprintf("%s-cpu-%02d.pprof", stem, slice))
			}
			return err
		})
	}
	err := work()
	done.Store(true)
	if err := errors.Join(err, g.Wait()); err != nil {
		return err
	}
	return r.saveHeaps(ctx, ordinary, coordinator)
}

// saveHeaps forces a collection, so it comes after any reading of memory.
func (r *rig) saveHeaps(ctx context.Context, ordinary, coordinator *cluster.Sidecar) error {
	for stem, get := range r.profilers(ordinary, coordinator) {
		if err := get.save(ctx, "heap?gc=1", stem+"-heap.pprof"); err != nil {
			return err
		}
	}
	return nil
}

func (get profiler) save(ctx context.Context, query, path string) error {
	profile, err := get(ctx, "/debug/pprof/"+query)
	if err != nil {
		return fmt.Errorf("fetch %s: %w", query, err)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(profile), 0o644)
}
