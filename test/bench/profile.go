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

// profilable returns those of the two that serve profiles, by the start of their files' names.
func (r *rig) profilable(ordinary, coordinator *cluster.Sidecar) map[string]*cluster.Sidecar {
	found := map[string]*cluster.Sidecar{}
	for role, s := range map[string]*cluster.Sidecar{"ordinary": ordinary, "coordinator": coordinator} {
		if s != nil && s.Address != "" {
			found[filepath.Join(r.bench.profile, r.bench.stamp()+"-"+role)] = s
		}
	}
	return found
}

// profiled runs work. With --profile, it saves the CPU profiles of that time and the heaps after it.
func (r *rig) profiled(ctx context.Context, ordinary, coordinator *cluster.Sidecar, work func() error) error {
	var g errgroup.Group
	var done atomic.Bool
	for stem, s := range r.profilable(ordinary, coordinator) {
		g.Go(func() (err error) {
			for slice := 1; err == nil && !done.Load(); slice++ {
				err = saveProfile(ctx, s, cpuSlice, fmt.Sprintf("%s-cpu-%02d.pprof", stem, slice))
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
	for stem, s := range r.profilable(ordinary, coordinator) {
		if err := saveProfile(ctx, s, "heap?gc=1", stem+"-heap.pprof"); err != nil {
			return err
		}
	}
	return nil
}

func saveProfile(ctx context.Context, s *cluster.Sidecar, query, path string) error {
	profile, err := s.Get(ctx, "/debug/pprof/"+query)
	if err != nil {
		return fmt.Errorf("fetch %s: %w", query, err)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(profile), 0o644)
}
