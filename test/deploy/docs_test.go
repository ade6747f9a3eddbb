package deploy

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// blocks returns a manual's YAML blocks.
func blocks(t *testing.T, manual string) (found []string) {
	t.Helper()
	for _, match := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(read(t, "../../docs/"+manual), -1) {
		found = append(found, match[1])
	}
	return found
}

// block returns the first one that has some text.
func block(t *testing.T, manual, text string) string {
	t.Helper()
	for _, found := range blocks(t, manual) {
		if strings.Contains(found, text) {
			return found
		}
	}
	t.Fatalf("%s has no YAML block with %q", manual, text)
	return ""
}

func TestManualsApply(t *testing.T) {
	t.Parallel()
	for _, manual := range []string{"install.md", "migration.md", "autoscaling.md", "backup.md", "resizing.md", "move.md"} {
		for i, text := range blocks(t, manual) {
			t.Run(fmt.Sprint(manual, i), func(t *testing.T) {
				switch heading, _, _ := strings.Cut(text, "\n"); heading {
				case "# kustomization.yaml", "# optional-rbac.yaml", "# nodepool.yaml":
					return // TestComponent and TestKarpenterNode use these.
				case "# values.yaml":
					var err error
					text, err = render(t, "manual", "default", text)
					must(t, err)
				}
				// Under other names, since the examples are installed too.
				kubectl(t, strings.ReplaceAll(text, "local", "manual"), "apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", "--filename=-")
			})
		}
	}
}

// TestExamples installs the plain manifests, and has every example's claims bind.
func TestExamples(t *testing.T) {
	t.Parallel()
	s := &site{Cluster: sharedCluster(t), t: t, name: "example-csi", driver: "local.example.com"}
	// This DaemonSet has a pod on every site's nodes, where nothing runs it.
	kubectl(t, "", "apply", "--validate=strict", "--filename", manifests)
	a, b := s.addNode("example-a"), s.addNode("example-b")
	s.startCoordinator()
	requireEveryPermission(t, s.startSidecar(a), s.startSidecar(b))

	examples, err := filepath.Glob("../../deploy/examples/*.yaml")
	must(t, err)
	for _, example := range examples {
		isManifest := !slices.Contains([]string{"values.yaml", "host-path.yaml", "kind.yaml"}, filepath.Base(example))
		if isManifest {
			kubectl(t, "", "apply", "--validate=strict", "--namespace", s.name, "--filename", example)
		}
	}
	s.bound("data-web-0")
	s.bound("data-db-0")
	s.bound("cache", a, b)
	home := a
	if b.volume(s.bound("vm-disk")) != nil {
		home = b
	}
	s.bound("vm-scratch", home)
	s.bound("vm-disk-copy", home)
}
