//go:build nodes

package nodes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// imageVersion is stamped into the product's image.
const imageVersion = "v0.0.0-nodes"

// assetsDir holds what every machine needs: kubelet and the images.
func assetsDir(work string) string { return filepath.Join(work, "assets") }

// prepareAssets does all that may need the network, which the tests lack.
func prepareAssets(ctx context.Context, work string) error {
	for _, name := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"} {
		if _, err := cluster.KubernetesBinary(ctx, name); err != nil {
			return err
		}
	}
	if _, err := cluster.EtcdBinary(ctx); err != nil {
		return err
	}
	if _, err := cluster.SnapshotterBinary(ctx, "snapshot-controller"); err != nil {
		return err
	}
	if err := copyBuilt(ctx, cluster.SidecarPackage, work); err != nil {
		return err
	}
	kubelet, err := cluster.KubernetesBinary(ctx, "kubelet")
	if err != nil {
		return err
	}
	if err := copyProgram(kubelet, assetsDir(work)); err != nil {
		return err
	}
	return buildImages(ctx, work)
}

func buildImages(ctx context.Context, work string) error {
	if _, err := output(exec.CommandContext(ctx, "go", "mod", "download")); err != nil {
		return err
	}
	snapshotter, err := cluster.SnapshotterBinary(ctx, "csi-snapshotter")
	if err != nil {
		return err
	}
	contents := filepath.Join(work, "context")
	if err := errors.Join(copyBuilt(ctx, cluster.DriverPackage, contents), copyProgram(snapshotter, contents), copyProgram("busybox", contents)); err != nil {
		return err
	}
	args := []string{"bash", "images/build.sh", contents, assetsDir(work), imageVersion}
	for _, prepare := range []func(ctx context.Context, work, contents string) ([]standIn, error){prepareSuite, prepareTutorial, prepareOperator} {
		standIns, err := prepare(ctx, work, contents)
		if err != nil {
			return err
		}
		for _, s := range standIns {
			args = append(args, s.target+"="+s.name)
		}
	}
	fmt.Fprintln(os.Stderr, "Building the images...")
	_, err = output(isolated(ctx, work, args...))
	return err
}

// A standIn is a target of images/Containerfile, under the name of a published image. No machine can pull one.
type standIn struct{ target, name string }

// allSet reports whether each of the environment variables has a value.
func allSet(variables ...string) bool {
	return !slices.ContainsFunc(variables, func(name string) bool { return os.Getenv(name) == "" })
}

func copyBuilt(ctx context.Context, pkg, dir string) error {
	program, err := cluster.Build(ctx, pkg)
	if err != nil {
		return err
	}
	return copyProgram(program, dir)
}

func copyProgram(name, dir string) error {
	return copyProgramAs(name, filepath.Join(dir, filepath.Base(name)))
}

func copyProgramAs(name, to string) error {
	path, err := exec.LookPath(name)
	if err != nil {
		return err
	}
	program, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(to), 0o755); err != nil {
		return err
	}
	return os.WriteFile(to, program, 0o755)
}
