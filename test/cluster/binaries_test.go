package cluster

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
)

const program = "#!/bin/sh\n"

// bareMachine has nothing installed, and a local release that serves content
// as kubectl, under program's checksum.
func bareMachine(t *testing.T, content string) (installer, *httptest.Server) {
	t.Setenv("PATH", t.TempDir())
	t.Setenv("KUBE_BIN_DIR", "")
	t.Setenv("KUBERNETES", "")
	release := httptest.NewServer(http.FileServerFS(fstest.MapFS{
		"kubectl":        {Data: []byte(content)},
		"kubectl.sha256": {Data: fmt.Appendf(nil, "%x\n", sha256.Sum256([]byte(program)))},
	}))
	t.Cleanup(release.Close)
	return installer{cache: t.TempDir(), releaseURL: release.URL}, release
}

func TestReleaseIsDownloadedOnce(t *testing.T) {
	in, release := bareMachine(t, program)
	for range 2 {
		path, err := in.find(t.Context(), "kubectl")
		if content, _ := os.ReadFile(path); err != nil || string(content) != program {
			t.Fatalf("found %q, %v", content, err)
		}
		release.Close()
	}
}

func TestBadChecksumLeavesNothingBehind(t *testing.T) {
	in, _ := bareMachine(t, "corrupted")
	if _, err := in.find(t.Context(), "kubectl"); err == nil || !strings.Contains(err.Error(), "checksum") {
		t.Errorf("got %v, want a checksum error", err)
	}
	if left, _ := filepath.Glob(filepath.Join(in.cache, "*kubectl*")); len(left) != 0 {
		t.Errorf("left in the cache: %v", left)
	}
}

func TestBrokenCondaFallsBackToTheRelease(t *testing.T) {
	in, _ := bareMachine(t, program)
	if err := os.WriteFile(filepath.Join(os.Getenv("PATH"), "conda"), []byte(program+"exit 1\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	if _, err := in.find(t.Context(), "kubectl"); err != nil {
		t.Error(err)
	}
}

func TestKubeBinDirComesFirst(t *testing.T) {
	in, _ := bareMachine(t, program)
	t.Setenv("KUBE_BIN_DIR", t.TempDir())
	want := filepath.Join(os.Getenv("KUBE_BIN_DIR"), "kubectl")
	if err := os.WriteFile(want, []byte(program), 0o755); err != nil {
		t.Fatal(err)
	}
	if got, err := in.find(t.Context(), "kubectl"); got != want {
		t.Errorf("found %q, %v; want %q", got, err, want)
	}
}
