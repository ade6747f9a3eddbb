package deploy

import (
	"path/filepath"
	"strings"
	"testing"
)

const lastRelease = "bbf4b86"

// TestUpgradeReusingValues installs the chart of each release from the history, and upgrades that to this one.
func TestUpgradeReusingValues(t *testing.T) {
	t.Parallel()
	for _, release := range []string{"7dd235e", lastRelease} {
		t.Run(release, func(t *testing.T) {
			s := newSite(t, "from-"+release)
			values := []string{
				"--set", s.expand("driver.name=$driver,driver.container.image=driver,daemonSet.nodeSelector.site=nowhere,resize.enabled=true"),
			}
			s.helm(append([]string{"install", s.name, releasedChart(t, release)}, values...)...)
			s.helm("upgrade", s.name, chart, "--reuse-values")

			got, want := s.helm("get", "manifest", s.name), s.helm(append([]string{"template", s.name, chart}, values...)...)
			for _, kind := range []string{"DaemonSet", "Deployment", "ClusterRole"} {
				if upgraded := strings.TrimSpace(document(got, kind)); upgraded == "" || upgraded != strings.TrimSpace(document(want, kind)) {
					t.Errorf("the %s is not that of a new installation:\n%s", kind, upgraded)
				}
			}
			const policy = "\nkind: ValidatingAdmissionPolicy\n"
			if strings.Count(got, policy) != strings.Count(want, policy) {
				t.Errorf("it has %d of %d policies", strings.Count(got, policy), strings.Count(want, policy))
			}
		})
	}
}

// helm runs against the site's namespace.
func (s *site) helm(args ...string) string {
	s.t.Helper()
	output, err := run(s.t, "", tool(s.t, "helm"), append(args, "--namespace", s.name, "--kubeconfig", s.Kubeconfig)...)
	must(s.t, err)
	return output
}

func releasedChart(t *testing.T, commit string) string {
	dir := t.TempDir()
	archive, err := run(t, "", "git", "-C", "../..", "archive", commit, "deploy")
	if err != nil {
		t.Skipf("the history lacks the release: %v", err)
	}
	_, err = run(t, archive, "tar", "-C", dir, "-x")
	must(t, err)
	return filepath.Join(dir, "deploy/chart")
}
