package cluster

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"k8s.io/apimachinery/pkg/util/version"
)

// releases has the patch release that is tested of each minor one. builtRelease is the one that tools/kubernetes pins.
var releases = map[string]string{"1.30": "1.30.3", "1.34": "1.34.3", "1.37": builtRelease}

const (
	defaultRelease = "1.34"
	builtRelease   = "1.37.2"
)

// KubernetesVersion returns the release that $KUBERNETES picks: a minor release that is listed above, or any patch release.
func KubernetesVersion() string {
	picked := cmp.Or(strings.TrimPrefix(strings.TrimSpace(os.Getenv("KUBERNETES")), "v"), defaultRelease)
	return cmp.Or(releases[picked], picked)
}

// AtLeast reports whether the tests run on this release of Kubernetes, or a later one.
func AtLeast(release string) bool {
	running, err := version.ParseGeneric(KubernetesVersion())
	return err == nil && running.AtLeast(version.MustParseGeneric(release))
}

// KubernetesBinary returns the path of a program such as kube-apiserver,
// kubectl or kubelet. It looks in $KUBE_BIN_DIR, the user's cache and $PATH.
// Failing that it installs the program into the cache, from conda-forge if
// micromamba or conda exists and otherwise from the official release, and
// shows its progress on standard error.
func KubernetesBinary(ctx context.Context, name string) (string, error) {
	if _, err := version.ParseSemantic(KubernetesVersion()); err != nil {
		return "", fmt.Errorf("KUBERNETES is %q, but must be one of %v or a patch release such as 1.33.4", KubernetesVersion(), slices.Sorted(maps.Keys(releases)))
	}
	if KubernetesVersion() == builtRelease {
		stamp := "-ldflags=-X k8s.io/component-base/version.gitVersion=v" + builtRelease
		return tool(ctx, "kubernetes", "k8s.io/kubernetes/cmd/"+name, name, stamp)
	}
	cache, err := cacheDir("kubernetes-" + KubernetesVersion())
	if err != nil {
		return "", err
	}
	release := fmt.Sprintf("https://dl.k8s.io/release/v%s/bin/%s/%s", KubernetesVersion(), runtime.GOOS, runtime.GOARCH)
	return installer{cache: cache, releaseURL: release}.find(ctx, name)
}

type installer struct {
	cache      string
	releaseURL string
}

func (in installer) find(ctx context.Context, name string) (string, error) {
	if path, ok := in.present(name); ok {
		return path, nil
	}
	unlock, err := lockDir(ctx, in.cache)
	if err != nil {
		return "", err
	}
	defer unlock()
	if path, ok := in.present(name); ok {
		return path, nil // Whoever held the lock installed it.
	}
	if err := in.install(ctx, name); err != nil {
		return "", fmt.Errorf("install %s (or set KUBE_BIN_DIR to a directory that has it): %w", name, err)
	}
	return filepath.Join(in.cache, name), nil
}

func (in installer) present(name string) (string, bool) {
	candidates := []string{filepath.Join(in.cache, name)}
	if os.Getenv("KUBERNETES") != "" {
		return firstExecutable(candidates...) // The others could be of any release.
	}
	candidates = append(candidates, name)
	if dir := os.Getenv("KUBE_BIN_DIR"); dir != "" {
		candidates = append([]string{filepath.Join(dir, name)}, candidates...)
	}
	return firstExecutable(candidates...)
}

func firstExecutable(candidates ...string) (string, bool) {
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, true
		}
	}
	return "", false
}

func (in installer) install(ctx context.Context, name string) error {
	if conda, ok := firstExecutable("micromamba", "conda"); ok {
		err := in.fromConda(ctx, conda, name)
		if err == nil || ctx.Err() != nil {
			return err
		}
		progress("Could not install from conda-forge: %v", err)
	}
	return in.fromRelease(ctx, name)
}

// fromConda links a program into the cache from an environment that holds them all.
func (in installer) fromConda(ctx context.Context, conda, name string) error {
	prefix := filepath.Join(in.cache, "conda")
	complete := filepath.Join(prefix, ".complete")
	if _, err := os.Stat(complete); err != nil {
		if err := createCondaEnv(ctx, conda, prefix); err != nil {
			return err
		}
		if err := os.WriteFile(complete, nil, 0o644); err != nil {
			return err
		}
	}
	program, err := exec.LookPath(filepath.Join(prefix, "bin", name))
	if err != nil {
		return err
	}
	return renameio.Symlink(program, filepath.Join(in.cache, name))
}

func createCondaEnv(ctx context.Context, conda, prefix string) error {
	defer announce("Installing Kubernetes %s from conda-forge with %s", KubernetesVersion(), filepath.Base(conda))()
	if err := os.RemoveAll(prefix); err != nil {
		return err
	}
	_, err := output(exec.CommandContext(ctx, conda, "create", "--yes", "--prefix", prefix,
		"--override-channels", "--channel", "conda-forge",
		"kubernetes-server="+KubernetesVersion(), "kubernetes-client="+KubernetesVersion()))
	return err
}

// fromRelease downloads a program, and keeps it only if its checksum is right.
func (in installer) fromRelease(ctx context.Context, name string) error {
	url := in.releaseURL + "/" + name
	defer announce("Downloading %s", url)()
	var published strings.Builder
	if err := download(ctx, http.DefaultClient, url+".sha256", &published); err != nil {
		return err
	}
	want, _, _ := strings.Cut(strings.TrimSpace(published.String()), " ")

	file, err := renameio.NewPendingFile(filepath.Join(in.cache, name), renameio.WithTempDir(in.cache), renameio.WithPermissions(0o755))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	hash := sha256.New()
	if err := download(ctx, http.DefaultClient, url, io.MultiWriter(file, hash)); err != nil {
		return err
	}
	if got := fmt.Sprintf("%x", hash.Sum(nil)); got != want {
		return fmt.Errorf("%s has checksum %s, but %s is published", url, got, want)
	}
	return file.CloseAtomicallyReplace()
}

// download copies a response's body, and fails unless its status is 200.
func download(ctx context.Context, client *http.Client, url string, to io.Writer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, response.Body)
	if response.StatusCode != http.StatusOK {
		err = fmt.Errorf("get %s: %s", url, response.Status)
	}
	return errors.Join(err, response.Body.Close())
}
