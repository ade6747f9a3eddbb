//go:build nodes

package nodes

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const (
	driverName       = "test.csi-node-provisioner.io"
	releaseName      = "local"
	releaseNamespace = "storage"
)

var nodeNames = []string{"node1", "node2"}

// A lab is a cluster with the chart installed. Labs share their addresses, so
// only one can run at a time.
type lab struct {
	*controlPlane
	machines map[string]*machine
}

// startLab returns once both nodes, and any others that are named, offer storage.
func startLab(t testing.TB, others ...string) *lab {
	t.Helper()
	l := startEmptyLab(t, others...)
	l.install(t)
	for name := range l.machines {
		l.awaitOffer(t, name, offer{label: true, capacity: true, registered: true})
	}
	return l
}

// startEmptyLab installs nothing.
func startEmptyLab(t testing.TB, others ...string) *lab {
	t.Helper()
	l := &lab{controlPlane: startControlPlane(t), machines: map[string]*machine{}}
	for i, name := range slices.Concat(nodeNames, others) {
		l.machines[name] = boot(t, name, i+1, l.kubeletConfig(name))
	}
	t.Cleanup(func() {
		if t.Failed() {
			l.report(t)
		}
	})
	for _, m := range l.machines {
		l.awaitReady(t, m)
	}
	return l
}

func (l *lab) awaitReady(t testing.TB, m *machine) {
	t.Helper()
	eventually(t, m.name+" is Ready", func() error {
		if m.off() {
			t.Fatalf("%s failed to boot", m.name)
		}
		node, err := l.Client.CoreV1().Nodes().Get(t.Context(), m.name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		}) {
			return fmt.Errorf("its conditions are %v", node.Status.Conditions)
		}
		return nil
	})
}

// install waits for the pods' probes to pass, under the chart's own RBAC and policy.
func (l *lab) install(t testing.TB) {
	t.Helper()
	l.helm(t, "install", releaseName, "../../deploy/chart", "--namespace", releaseNamespace, "--create-namespace", "--values", "testdata/values.yaml")
	for _, workload := range []string{"daemonset/" + releaseName + "-sidecar", "deployment/" + releaseName + "-coordinator"} {
		_, err := l.kubectl("--namespace", releaseNamespace, "rollout", "status", workload)
		check(t, err)
	}
}

func (l *lab) helm(t testing.TB, args ...string) {
	t.Helper()
	helm := exec.CommandContext(t.Context(), "helm", args...)
	helm.Env = []string{"KUBECONFIG=" + l.Kubeconfig, "HOME=" + l.Dir}
	_, err := output(helm)
	check(t, err)
}

// kubectl has a deadline of its own, because it also runs after a test has ended.
func (l *lab) kubectl(args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	kubectl, err := cluster.KubernetesBinary(ctx, "kubectl")
	if err != nil {
		return "", err
	}
	cmd := exec.CommandContext(ctx, kubectl, args...)
	cmd.Env = []string{"KUBECONFIG=" + l.Kubeconfig, "HOME=" + l.Dir}
	return output(cmd)
}

// releasePod returns the name of the "sidecar" or "coordinator" pod on a node.
func (l *lab) releasePod(t testing.TB, component, node string) string {
	t.Helper()
	pods, err := l.Client.CoreV1().Pods(releaseNamespace).List(t.Context(), metav1.ListOptions{
		LabelSelector: "app.kubernetes.io/component=" + component,
		FieldSelector: "spec.nodeName=" + node,
	})
	check(t, err)
	if len(pods.Items) != 1 {
		t.Fatalf("%s has %d %s pods", node, len(pods.Items), component)
	}
	return pods.Items[0].Name
}

// shell runs a script in the root of the repository, as a user of the cluster would. It returns all that the script printed.
func (l *lab) shell(t testing.TB, script string) string {
	t.Helper()
	kubectl, err := cluster.KubernetesBinary(t.Context(), "kubectl")
	check(t, err)
	bin := t.TempDir()
	check(t, os.Symlink(kubectl, filepath.Join(bin, "kubectl")))
	ctx, cancel := context.WithTimeout(t.Context(), slowPatience)
	defer cancel()
	shell := exec.CommandContext(ctx, "bash", "-euxc", script)
	shell.Dir = "../.."
	shell.Env = []string{"KUBECONFIG=" + l.Kubeconfig, "HOME=" + l.Dir, "PATH=" + bin + ":" + os.Getenv(workEnv) + ":" + os.Getenv("PATH")}
	out, err := shell.CombinedOutput()
	if err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	return string(out)
}
