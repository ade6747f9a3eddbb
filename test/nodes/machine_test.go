//go:build nodes

package nodes

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A machine runs containerd and kubelet. The scripts in machine/ build it.
type machine struct {
	name        string
	dir, logDir string
	process     *cluster.Process
}

// boot starts machine number n, which lasts until the test ends.
func boot(t testing.TB, name string, n int, kubeconfig clientcmdapi.Config) *machine {
	t.Helper()
	work := os.Getenv(workEnv)
	dir, err := os.MkdirTemp(work, name+"-")
	check(t, err)
	m := &machine{name: name, dir: dir, logDir: filepath.Join(dir, "log")}
	check(t, os.Mkdir(m.logDir, 0o755))
	check(t, os.Mkdir(filepath.Join(dir, "root"), 0o755))
	if _, benchmark := t.(*testing.B); benchmark {
		check(t, os.Mkdir(filepath.Join(dir, "volumes"), 0o755))
	}
	check(t, clientcmd.WriteToFile(kubeconfig, filepath.Join(dir, "credentials", "kubeconfig")))
	cgroups, err := makeCgroups(filepath.Base(work) + "-" + filepath.Base(dir))
	check(t, err)

	m.process, err = cluster.StartProcess(cluster.Command{
		Path: "unshare",
		Args: append([]string{
			"--net", "--mount", "--uts", "--ipc", "--pid", "--kill-child",
			"bash", "machine/assemble.sh", name, strconv.Itoa(n), dir, assetsDir(work),
		}, cgroups...),
		LogFile: filepath.Join(m.logDir, "boot.log"),
	})
	check(t, err)
	t.Cleanup(func() { m.powerOff(t) })
	return m
}

func (m *machine) off() bool {
	_, exited := m.process.ExitCode()
	return exited
}

// powerOff kills all that runs on the machine. The cable goes first, or the
// kernel would politely close its connections.
func (m *machine) powerOff(t testing.TB) {
	t.Helper()
	if m.off() {
		return
	}
	err := unplug(context.Background(), m.name)
	m.process.Kill()
	check(t, errors.Join(err, m.detachLoops()))
}

// detachLoops frees the loop devices whose files are on the machine. They belong to the host's kernel, and would outlive it.
func (m *machine) detachLoops() error {
	own, _ := os.ReadFile(filepath.Join(m.dir, "filesystems")) // A machine that failed to boot has none.
	table, err := output(exec.Command("losetup", "--list", "--noheadings", "--output", "NAME,BACK-MAJ:MIN"))
	for line := range strings.Lines(table) {
		if row := strings.Fields(line); len(row) == 2 && slices.Contains(strings.Fields(string(own)), row[1]) {
			_, _ = output(exec.Command("losetup", "--detach", row[0])) // One that was in use by the last may have gone with it.
		}
	}
	return err
}

// path returns where a file of the machine can be reached from outside.
func (m *machine) path(name string) string {
	return filepath.Join("/proc", strconv.Itoa(m.process.PID()), "root", name)
}
