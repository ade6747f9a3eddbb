// Package e2e tests real sidecar processes on a real control plane, against
// drivers over real gRPC. The tests share a few control planes; each has a world
// of its own, with its own driver name, namespace and nodes.
package e2e

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

var (
	// binary runs as sidecars and coordinators, and cli as the subcommands, which tests repeat too often to afford the race detector.
	binary, cli string
	// Each test's coordinator lists and watches the objects of all the tests on its control plane, so several cost less than one.
	controlPlanes [4]controlPlane
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so it takes this many at once to keep two cores busy.
	if err := flag.Set("test.parallel", "12"); err != nil {
		panic(err)
	}
	flag.StringVar(&binary, "sidecar", "", "run this binary as the sidecar, such as one built with -race")
	flag.DurationVar(&patience, "patience", patience, "how long to wait for a condition")
	flag.Parse()

	code, err := 0, build(context.Background())
	if err == nil {
		code = m.Run()
	}
	for i := range controlPlanes {
		err = errors.Join(err, controlPlanes[i].stop())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

// build makes the slow programs first, as a compiler would starve the tests that run beside it.
func build(ctx context.Context) (err error) {
	if cli, err = cluster.Build(ctx, cluster.SidecarPackage); err != nil {
		return err
	}
	binary = cmp.Or(binary, cli)
	if _, err := cluster.Build(ctx, cluster.MoverPackage); err != nil {
		return err
	}
	for _, name := range []string{"snapshot-controller", "csi-snapshotter"} {
		if _, err := cluster.SnapshotterBinary(ctx, name); err != nil {
			return err
		}
	}
	for _, program := range []string{cluster.SidecarPackage, cluster.MoverPackage} {
		if _, err := cluster.BuildRelease(ctx, lastRelease, program); err != nil && !errors.Is(err, cluster.ErrNoCommit) {
			return err
		}
	}
	return nil
}

// A controlPlane starts when a test first needs it.
type controlPlane struct {
	once    sync.Once
	cluster *cluster.Cluster
	err     error
}

func (p *controlPlane) get() (*cluster.Cluster, error) {
	p.once.Do(func() {
		ctx := context.Background() // It outlives that test.
		if p.cluster, p.err = cluster.Start(ctx, cluster.Options{}); p.err != nil {
			return
		}
		_, err := p.cluster.StartSnapshotController(ctx)
		p.err = errors.Join(err, p.cluster.InstallMoveAPI(ctx), p.cluster.ApplyFile(ctx, "deploy/chart/files/keep-bound.yaml"))
	})
	return p.cluster, p.err
}

func (p *controlPlane) stop() error {
	if p.cluster == nil {
		return nil
	}
	return p.cluster.Stop()
}
