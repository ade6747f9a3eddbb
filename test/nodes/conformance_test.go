//go:build nodes

package nodes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// conformanceEnv, if it is set, has Kubernetes' external storage suite run. Its value is a pattern for the specs to run.
const conformanceEnv = "CONFORMANCE"

// The specs that are set apart. docs/tested.md has the reasons.
const (
	skipped       = `\[Disruptive\]|with any volume data source`
	needImmediate = "volume_modify_stress.go"
)

// prepareSuite builds the suite, and returns stand-ins for the images that it runs.
func prepareSuite(ctx context.Context, work, contents string) (standIns []standIn, err error) {
	if os.Getenv(conformanceEnv) == "" {
		return nil, nil
	}
	suite, ginkgo, agnhost, err := cluster.StorageSuite(ctx)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(copyProgram(suite, work), copyProgram(ginkgo, work), copyProgram(agnhost, contents)); err != nil {
		return nil, err
	}
	list := exec.CommandContext(ctx, suite, "-print-images")
	list.Env = append(os.Environ(), "KUBE_TEST_REPO_LIST=testdata/registries.yaml")
	images, err := output(list)
	for name := range strings.FieldsSeq(images) {
		target := "busybox"
		if strings.Contains(name, "/agnhost:") {
			target = "agnhost"
		} else if strings.Contains(name, "/glibc-") {
			target = "gnu"
		}
		standIns = append(standIns, standIn{target, name})
	}
	return standIns, err
}

func TestConformance(t *testing.T) {
	focus := os.Getenv(conformanceEnv)
	if focus == "" {
		t.Skip("run make conformance")
	}
	l := startLab(t)
	check(t, l.Apply(t.Context(), "---\n{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: fast}, driverName: "+driverName+", parameters: {iops: high}}"))
	l.runSuite(t, "local", "--focus="+focus, "--skip="+skipped, "--skip-file="+needImmediate)
	l.runSuite(t, "immediate", "--focus="+focus, "--focus-file="+needImmediate)

	for _, node := range nodeNames {
		eventually(t, "no volume is left on "+node, func() error {
			left, err := os.ReadDir(l.machines[node].path("/var/lib/testdriver/volumes"))
			if len(left) > 0 {
				return fmt.Errorf("it has %v", left)
			}
			return err
		})
	}
}

// runSuite runs the chosen specs with one of the chart's classes.
func (l *lab) runSuite(t *testing.T, class string, choice ...string) {
	kubectl, err := cluster.KubernetesBinary(t.Context(), "kubectl")
	check(t, err)
	registries, err := filepath.Abs("testdata/registries.yaml")
	check(t, err)
	described, err := os.ReadFile("testdata/conformance.yaml")
	check(t, err)
	work, definition := os.Getenv(workEnv), filepath.Join(t.TempDir(), "driver.yaml")
	check(t, os.WriteFile(definition, fmt.Appendf(described, "StorageClass: {FromExistingClassName: %s}\n", class), 0o600))

	args := append([]string{"--procs=12", "--no-color", "--silence-skips", "--timeout=90m"}, choice...)
	if dir := os.Getenv("REPORTS"); dir != "" {
		args = append(args, "--output-dir="+dir, "--json-report="+class+".json")
	}
	suite := exec.CommandContext(t.Context(), filepath.Join(work, "ginkgo"), append(args, filepath.Join(work, "storage.test"), "--",
		"--kubeconfig="+l.Kubeconfig, "--kubectl-path="+kubectl, "--storage.testdriver="+definition)...)
	suite.Env = append(os.Environ(), "HOME="+l.Dir, "KUBE_TEST_REPO_LIST="+registries)
	suite.Stdout, suite.Stderr = os.Stdout, os.Stderr
	if err := suite.Run(); err != nil {
		t.Errorf("the suite failed with class %s: %v", class, err)
	}
}
