//go:build nodes

package nodes

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// exec runs a command in a container until it succeeds, so it must be safe to repeat.
func (l *lab) exec(t testing.TB, namespace, pod, container string, command ...string) (out string) {
	t.Helper()
	eventually(t, fmt.Sprintf("pod %s has run %q", pod, command), func() (err error) {
		out, err = l.kubectl(append([]string{"exec", "--namespace", namespace, pod, "--container", container, "--"}, command...)...)
		return err
	})
	return out
}

func (l *lab) write(t testing.TB, pod, text string) {
	t.Helper()
	l.exec(t, metav1.NamespaceDefault, pod, "main", "sh", "-c", `echo "$0" >/data/file`, text)
}

func (l *lab) wantData(t testing.TB, pod, want string) {
	t.Helper()
	if got := l.exec(t, metav1.NamespaceDefault, pod, "main", "cat", "/data/file"); got != want {
		t.Errorf("Pod %s reads %q, want %q", pod, got, want)
	}
}

// awaitErased waits until no file on a node's disk holds text.
func (l *lab) awaitErased(t testing.TB, node, text string) {
	t.Helper()
	eventually(t, fmt.Sprintf("%q is erased from %s", text, node), func() error {
		if files := l.filesHolding(t, node, text); len(files) > 0 {
			return fmt.Errorf("it is in %v", files)
		}
		return nil
	})
}

// filesHolding searches the driver's own directory.
func (l *lab) filesHolding(t testing.TB, node, text string) []string {
	t.Helper()
	const search = `find /data -type f -exec grep -qF "$0" {} \; -print` // grep -r would wait on a FIFO.
	return strings.Fields(l.exec(t, releaseNamespace, l.releasePod(t, "sidecar", node), "driver", "sh", "-c", search, text))
}
