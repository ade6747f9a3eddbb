// Package e2e tests real sidecar processes on a real control plane, against
// drivers over real gRPC. The tests share the control plane; each has a world
// of its own, with its own driver name, namespace and nodes.
package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

var (
	control *cluster.Cluster
	binary  string
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so many more can run at once than there are cores.
	if err := flag.Set("test.parallel", "20"); err != nil {
		panic(err)
	}
	flag.StringVar(&binary, "sidecar", "", "test this binary, such as one built with -race")
	flag.Parse()
	code, err := runTests(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

func runTests(m *testing.M) (code int, err error) {
	ctx := context.Background()
	if binary == "" {
		if binary, err = cluster.Build(ctx, cluster.SidecarPackage); err != nil {
			return 0, err
		}
	}
	if control, err = cluster.Start(ctx, cluster.Options{}); err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, control.Stop()) }()
	if _, err := control.StartSnapshotController(ctx); err != nil {
		return 0, err
	}
	return m.Run(), nil
}
