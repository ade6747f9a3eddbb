//go:build nodes

package nodes

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A machine runs containerd and kubelet. The scripts in machine/ build it.
type machine struct {
	name    string
	logDir  string
	process *cluster.Process
}

// boot starts machine number n, which lasts until the test ends.
func boot(t *testing.T, name string, n int, kubeconfig clientcmdapi.Config) *machine {
	t.Helper()
	work := os.Getenv(workEnv)
	dir, err := os.MkdirTemp(work, name+"-")
	check(t, err)
	m := &machine{name: name, logDir: filepath.Join(dir, "log")}
	check(t, os.Mkdir(m.logDir, 0o755))
	check(t, os.Mkdir(filepath.Join(dir, "root"), 0o755))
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
func (m *machine) powerOff(t *testing.T) {
	t.Helper()
	if m.off() {
		return
	}
	err := unplug(context.Background(), m.name)
	m.process.Kill()
	check(t, err)
}
