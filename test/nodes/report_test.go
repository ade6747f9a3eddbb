//go:build nodes

package nodes

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// report logs what is needed to understand a failure, as the lab is about to go.
func (l *lab) report(t testing.TB) {
	t.Helper()
	for _, kinds := range []string{"nodes,pods,persistentvolumeclaims,persistentvolumes,csistoragecapacities,leases", "events"} {
		table, err := l.kubectl("get", kinds, "--all-namespaces", "--output=wide")
		if err != nil {
			table = err.Error()
		}
		t.Logf("%s:\n%s", kinds, table)
	}
	for _, m := range l.machines {
		// These are files of the host, and so outlive a power failure.
		for _, pattern := range []string{"*.log", "pods/" + releaseNamespace + "_*/*/*.log", "pods/default_*/*/*.log", "pods/cnpg-system_*/*/*.log"} {
			files, _ := filepath.Glob(filepath.Join(m.logDir, pattern))
			for _, file := range files {
				t.Logf("%s:\n%s", file, tail(file, 40))
			}
		}
	}
}

func tail(file string, n int) string {
	text, err := os.ReadFile(file)
	if err != nil {
		return err.Error()
	}
	lines := strings.Split(strings.TrimSpace(string(text)), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
