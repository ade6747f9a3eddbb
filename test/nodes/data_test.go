//go:build nodes

package nodes

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// exec runs a command in a container until it succeeds, so it must be safe to repeat.
func (l *lab) exec(t *testing.T, namespace, pod, container string, command ...string) (out string) {
	t.Helper()
	eventually(t, fmt.Sprintf("pod %s has run %q", pod, command), func() (err error) {
		out, err = l.kubectl(append([]string{"exec", "--namespace", namespace, pod, "--container", container, "--"}, command...)...)
		return err
	})
	return out
}

func (l *lab) write(t *testing.T, pod, text string) {
	t.Helper()
	l.exec(t, metav1.NamespaceDefault, pod, "main", "sh", "-c", `echo "$0" >/data/file`, text)
}

func (l *lab) wantData(t *testing.T, pod, want string) {
	t.Helper()
	if got := l.exec(t, metav1.NamespaceDefault, pod, "main", "cat", "/data/file"); got != want {
		t.Errorf("Pod %s reads %q, want %q", pod, got, want)
	}
}

// awaitErased waits until no file on a node's disk holds text.
func (l *lab) awaitErased(t *testing.T, node, text string) {
	t.Helper()
	eventually(t, fmt.Sprintf("%q is erased from %s", text, node), func() error {
		if files := l.filesHolding(t, node, text); len(files) > 0 {
			return fmt.Errorf("it is in %v", files)
		}
		return nil
	})
}

// filesHolding searches the driver's own directory.
func (l *lab) filesHolding(t *testing.T, node, text string) []string {
	t.Helper()
	const search = `grep -rlF "$0" /data || [ $? = 1 ]` // 1 means that nothing matched.
	return strings.Fields(l.exec(t, releaseNamespace, l.releasePod(t, "sidecar", node), "driver", "sh", "-c", search, text))
}
