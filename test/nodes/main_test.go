//go:build nodes

package nodes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

// workEnv names the work directory, in the isolated copy of this program.
const workEnv = "CSI_NODES_TEST_DIR"

// TestMain runs the tests in a copy of itself, as the first process of new
// namespaces. However that copy ends, the kernel then removes its processes,
// mounts and links, and the original is still there to remove the rest.
func TestMain(m *testing.M) {
	var err error
	if os.Getpid() == 1 && os.Getenv(workEnv) != "" {
		if err = makeSwitch(context.Background()); err == nil {
			os.Exit(m.Run())
		}
	} else {
		err = supervise()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func supervise() (err error) {
	// go test sends SIGQUIT when its time is up.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	defer stop()
	if err := checkHost(); err != nil {
		return err
	}
	work, err := os.MkdirTemp("", "csi-nodes-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, removeCgroups(filepath.Base(work)), os.RemoveAll(work)) }()

	if err := prepareAssets(ctx, work); err != nil {
		return err
	}
	tests := isolated(ctx, work, os.Args...)
	tests.Env = append(tests.Env, workEnv+"="+work)
	tests.Stdout, tests.Stderr = os.Stdout, os.Stderr
	runtime.LockOSThread() // Pdeathsig fires when the thread that forked ends.
	return tests.Run()
}

// isolated returns a command that has no network, leaves no mount or process
// behind, keeps its temporary files in work, and dies with us.
func isolated(ctx context.Context, work string, argv ...string) *exec.Cmd {
	flags := []string{"--net", "--pid", "--mount-proc", "--kill-child", "--"}
	cmd := exec.CommandContext(ctx, "unshare", append(flags, argv...)...)
	cmd.Env = append(os.Environ(), "TMPDIR="+work)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	return cmd
}

// output runs a command to its end. An error includes all that it wrote.
func output(cmd *exec.Cmd) (string, error) {
	var complaints strings.Builder
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", cmd, err, out, complaints.String())
	}
	return strings.TrimSpace(string(out)), nil
}
