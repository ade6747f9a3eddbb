//go:build nodes

package nodes

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// tutorialNeeds name the programs of the tutorial's published images. POSTGRES is a directory.
var tutorialNeeds = []string{"HOST_PATH_DRIVER", "REGISTRAR", "LIVENESS_PROBE", "POSTGRES"}

func prepareTutorial(_ context.Context, _, contents string) ([]standIn, error) {
	if !allSet(tutorialNeeds...) {
		return nil, nil
	}
	standIns := []standIn{
		{"csi-node-provisioner", "docker.io/library/csi-node-provisioner:tutorial"},
		{"host-path", "registry.k8s.io/sig-storage/hostpathplugin:v1.17.1"},
		{"registrar", "registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.17.0"},
		{"liveness-probe", "registry.k8s.io/sig-storage/livenessprobe:v2.19.0"},
		{"postgres", "docker.io/library/postgres:15"},
	}
	return standIns, errors.Join(
		copyProgramAs(os.Getenv("HOST_PATH_DRIVER"), filepath.Join(contents, "hostpathplugin")),
		copyProgramAs(os.Getenv("REGISTRAR"), filepath.Join(contents, "csi-node-driver-registrar")),
		copyProgramAs(os.Getenv("LIVENESS_PROBE"), filepath.Join(contents, "livenessprobe")),
	)
}

var shellBlock = regexp.MustCompile("(?s)```sh\n(.*?)```")

// The lab takes the place of the blocks that call kind.
func TestTutorial(t *testing.T) {
	if !allSet(tutorialNeeds...) {
		t.Skipf("it needs %v", tutorialNeeds)
	}
	page, err := os.ReadFile("../../docs/tutorial.md")
	check(t, err)
	var script strings.Builder
	for _, block := range shellBlock.FindAllStringSubmatch(string(page), -1) {
		if !strings.Contains(block[1], "kind ") {
			script.WriteString(block[1])
		}
	}
	out := startEmptyLab(t).shell(t, script.String())
	t.Log(out)
	_, afterDrain, drained := strings.Cut(out, " drained\n")
	for _, want := range []string{"Done", "written before the drain", "holds no data"} {
		if !drained || !strings.Contains(afterDrain, want) {
			t.Errorf("After the drain, nothing says %q", want)
		}
	}
}

func TestTutorialsDriverGetsItsSocketsBack(t *testing.T) {
	if !allSet(tutorialNeeds...) {
		t.Skipf("it needs %v", tutorialNeeds)
	}
	l := startEmptyLab(t)
	l.helm(t, "install", releaseName, "../../deploy/chart", "--namespace", releaseNamespace, "--create-namespace", "--wait",
		"--values", "../../deploy/examples/host-path.yaml", "--set", "image.tag=tutorial")
	l.removeSockets(t, "hostpath.csi.k8s.io")
	l.must(t, "apply", "--filename", "../../deploy/examples/postgres.yaml")
	l.awaitRunning(t, "db-0")
}
