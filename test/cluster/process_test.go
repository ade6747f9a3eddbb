package cluster_test

import (
	"path/filepath"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

func TestProcessLogsAcrossRestartsAndNeverSeesKubeconfig(t *testing.T) {
	t.Setenv("KUBECONFIG", "the-users-own")
	p, err := cluster.StartProcess(cluster.Command{
		Path:    "sh",
		Args:    []string{"-c", `echo "$GREETING$KUBECONFIG"; exit 3`},
		Env:     []string{"GREETING=hello"},
		LogFile: filepath.Join(t.TempDir(), "log"),
	})
	must(t, err)
	<-p.Exited()
	must(t, p.Restart())
	<-p.Exited()
	if code, _ := p.ExitCode(); code != 3 || p.Log() != "hello\nhello\n" {
		t.Errorf("exited with %d after writing %q", code, p.Log())
	}
}
