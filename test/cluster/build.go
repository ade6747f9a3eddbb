package cluster

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
)

// This repository's commands, for [Build].
const (
	SidecarPackage = "./cmd/csi-node-provisioner"
	MoverPackage   = "./cmd/mover"
	DriverPackage  = "./test/driver/cmd/testdriver"
)

// built maps a package to its binary, once this process has built it.
var built sync.Map

// Build compiles a command of this repository into the user's cache, once per
// process, and returns the binary. pkg is relative to the repository's root.
//
// The test cache cannot see those sources: run tests that use Build with -count=1.
func Build(ctx context.Context, pkg string) (string, error) {
	root, err := moduleDir(ctx, "")
	if err != nil {
		return "", err
	}
	// Each checkout has its own directory, so that none runs another's code.
	dir, err := cacheDir("build-" + shortHash(root))
	if err != nil {
		return "", err
	}
	unlock, err := lockDir(ctx, dir)
	if err != nil {
		return "", err
	}
	defer unlock()

	binary := filepath.Join(dir, filepath.Base(pkg))
	if _, ok := built.Load(pkg); ok {
		return binary, nil
	}
	defer announce("Building %s", pkg)()
	if err := goBuild(ctx, root, pkg, binary); err != nil {
		return "", err
	}
	built.Store(pkg, binary)
	return binary, nil
}

// EtcdBinary returns the etcd that tools/etcd pins, building it on first use.
func EtcdBinary(ctx context.Context) (string, error) {
	return tool(ctx, "etcd", "go.etcd.io/etcd/server/v3", "etcd")
}

// SnapshotterBinary returns "snapshot-controller" or "csi-snapshotter" as tools/snapshotter pins them, building it on first use.
func SnapshotterBinary(ctx context.Context, name string) (string, error) {
	return tool(ctx, "snapshotter", "github.com/kubernetes-csi/external-snapshotter/v8/cmd/"+name, name)
}

// StorageSuite returns Kubernetes' external storage suite, and the programs that it needs, as tools/kubernetes pins them.
func StorageSuite(ctx context.Context) (suite, ginkgo, agnhost string, err error) {
	root, err := moduleDir(ctx, "")
	if err != nil {
		return "", "", "", err
	}
	dir, err := cacheDir("build-" + shortHash(root))
	if err != nil {
		return "", "", "", err
	}
	defer announce("Building the storage suite, which takes ten minutes the first time")()
	suite = filepath.Join(dir, "storage.test")
	build := exec.CommandContext(ctx, "go", "test", "-C", filepath.Join(root, "tools", "kubernetes"), "-c", "-vet=off", "-o", suite, "./storage")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	_, err = output(build)
	ginkgo, noGinkgo := tool(ctx, "kubernetes", "github.com/onsi/ginkgo/v2/ginkgo", "ginkgo")
	agnhost, noAgnhost := tool(ctx, "kubernetes", "k8s.io/kubernetes/test/images/agnhost", "agnhost")
	return suite, ginkgo, agnhost, errors.Join(err, noGinkgo, noAgnhost)
}

// tool returns a command that a module under tools/ pins, building it on first use.
func tool(ctx context.Context, module, pkg, name string, flags ...string) (string, error) {
	root, err := moduleDir(ctx, "")
	if err != nil {
		return "", err
	}
	source := filepath.Join(root, "tools", module)
	pins, err := os.ReadFile(filepath.Join(source, "go.mod"))
	if err != nil {
		return "", err
	}
	return buildOnce(ctx, module+"-"+shortHash(string(pins)), name, func(binary string) error { return goBuild(ctx, source, pkg, binary, flags...) })
}

// ErrNoCommit means that the checkout lacks a commit, as a shallow clone may.
var ErrNoCommit = errors.New("this checkout does not have the commit")

// BuildRelease returns a program as of a commit of this repository, building it on first use.
func BuildRelease(ctx context.Context, commit, pkg string) (string, error) {
	root, err := moduleDir(ctx, "")
	if err != nil {
		return "", err
	}
	return buildOnce(ctx, "release-"+commit, filepath.Base(pkg), func(binary string) (err error) {
		source, err := os.MkdirTemp("", "release-")
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, os.RemoveAll(source)) }()
		archive := filepath.Join(source, "source.tar")
		if _, err := output(exec.CommandContext(ctx, "git", "-C", root, "archive", "--output", archive, commit)); err != nil {
			return fmt.Errorf("%w: %w", ErrNoCommit, err)
		}
		if _, err := output(exec.CommandContext(ctx, "tar", "-C", source, "-xf", archive)); err != nil {
			return err
		}
		return goBuild(ctx, source, pkg, binary)
	})
}

// buildOnce returns a binary in the user's cache, and calls build if it is not there yet.
func buildOnce(ctx context.Context, key, name string, build func(binary string) error) (string, error) {
	dir, err := cacheDir(key)
	if err != nil {
		return "", err
	}
	unlock, err := lockDir(ctx, dir)
	if err != nil {
		return "", err
	}
	defer unlock()

	binary := filepath.Join(dir, name)
	if _, err := os.Stat(binary); err == nil {
		return binary, nil
	}
	defer announce("Building %s, which takes minutes the first time", name)()
	if err := build(binary + ".partial"); err != nil {
		return "", err
	}
	return binary, os.Rename(binary+".partial", binary)
}

func goBuild(ctx context.Context, module, pkg, binary string, flags ...string) error {
	cmd := exec.CommandContext(ctx, "go", slices.Concat([]string{"build", "-C", module, "-o", binary}, flags, []string{pkg})...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	_, err := output(cmd)
	return err
}

// moduleDir locates a dependency's source, or this repository's if module is empty.
func moduleDir(ctx context.Context, module string) (string, error) {
	args := []string{"list", "-m", "-f", "{{.Dir}}"}
	if module != "" {
		args = append(args, module)
	}
	return output(exec.CommandContext(ctx, "go", args...))
}

// output runs a command to its end. An error includes what it complained of.
func output(cmd *exec.Cmd) (string, error) {
	var complaints strings.Builder
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", cmd, err, complaints.String())
	}
	return strings.TrimSpace(string(out)), nil
}

func cacheDir(name string) (string, error) {
	cache, err := os.UserCacheDir()
	return filepath.Join(cache, "csi-node-provisioner", name), err
}

// lockDir creates dir and excludes other goroutines and processes from it:
// go test runs several packages at once.
func lockDir(ctx context.Context, dir string) (unlock func(), err error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(dir, ".lock"))
	if _, err := lock.TryLockContext(ctx, pollInterval); err != nil {
		return nil, fmt.Errorf("lock %s: %w", dir, err)
	}
	return func() { _ = lock.Close() }, nil
}

func shortHash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%x", sum[:6])
}

func progress(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
}

// announce names a slow step, and shows signs of life until done is called.
func announce(format string, args ...any) (done func()) {
	progress(format+"...", args...)
	start, finished := time.Now(), make(chan struct{})
	go func() {
		for {
			select {
			case <-time.After(15 * time.Second):
				progress("  still at it after %s", time.Since(start).Round(time.Second))
			case <-finished:
				return
			}
		}
	}()
	return func() { close(finished) }
}
