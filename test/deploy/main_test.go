// Package deploy tests what is under deploy/, and the manuals that describe it,
// against a real control plane.
package deploy

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const patience = 40 * time.Second

var (
	running *cluster.Cluster
	// start is lazy, since some tests need no control plane.
	start = sync.OnceValue(func() (err error) {
		ctx := context.Background()
		options := cluster.Options{ControllerManagerArgs: []string{
			"--controllers=daemonset-controller,disruption-controller,deployment-controller,replicaset-controller,validatingadmissionpolicy-status-controller",
		}}
		if running, err = cluster.Start(ctx, options); err != nil {
			return err
		}
		if err := running.InstallMoveAPI(ctx); err != nil {
			return err
		}
		_, err = running.StartSnapshotController(ctx)
		return err
	})
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so the number of cores is too low a default.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	code := m.Run()
	if running != nil {
		if err := running.Stop(); err != nil {
			fmt.Fprintln(os.Stderr, "stop the cluster:", err)
			code = 1
		}
	}
	os.Exit(code)
}

func sharedCluster(t *testing.T) *cluster.Cluster {
	t.Helper()
	must(t, start())
	return running
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

// eventually waits for check to pass, and otherwise fails with its last complaint.
func eventually(t *testing.T, check func() error) {
	t.Helper()
	eventuallyWithin(t, patience, check)
}

func eventuallyWithin(t *testing.T, limit time.Duration, check func() error) {
	t.Helper()
	var last error
	err := wait.PollUntilContextTimeout(t.Context(), 100*time.Millisecond, limit, true, func(context.Context) (bool, error) {
		last = check()
		return last == nil, nil
	})
	if err != nil {
		t.Fatalf("still after %s: %v", limit, last)
	}
}

// expect returns err if there is one, and otherwise a complaint unless ok.
func expect(err error, ok bool, format string, args ...any) error {
	if err != nil || ok {
		return err
	}
	return fmt.Errorf(format, args...)
}

// tool finds a program on PATH. Only CI insists on it.
func tool(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	switch {
	case err != nil && os.Getenv("CI") == "true":
		t.Fatalf("CI needs %s on PATH", name)
	case err != nil:
		t.Skipf("put %s on PATH to run this test", name)
	}
	return path
}

// run returns a program's output. Its error includes what the program said.
func run(t *testing.T, input, program string, args ...string) (string, error) {
	command := exec.CommandContext(t.Context(), program, args...)
	command.Stdin = strings.NewReader(input)
	output, err := command.Output()
	if exit, failed := errors.AsType[*exec.ExitError](err); failed {
		err = fmt.Errorf("%s %s: %w\n%s%s", program, strings.Join(args, " "), err, output, exit.Stderr)
	}
	return string(output), err
}

// kubectl runs against the shared cluster, as its administrator.
func kubectl(t *testing.T, input string, args ...string) string {
	t.Helper()
	program, err := cluster.KubernetesBinary(t.Context(), "kubectl")
	must(t, err)
	c := sharedCluster(t)
	output, err := run(t, input, program, append([]string{"--kubeconfig=" + c.Kubeconfig, "--cache-dir=" + c.Dir + "/kubectl"}, args...)...)
	must(t, err)
	return output
}
