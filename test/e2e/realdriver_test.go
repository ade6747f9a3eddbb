package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A realDriver is somebody else's driver, whose binary an environment variable names.
type realDriver struct {
	variable string
	// mkfs and mountOptions give it the file system that it needs. Where the kernel lacks
	// those options the disk is mounted without, for a build that does not ask for them.
	mkfs         []string
	mountOptions string
	args         func(driver, node, socket, dir string) []string
	// sidecarArgs are those of its own manifest.
	sidecarArgs string
	// thin volumes take up only what is written to them.
	thin bool
}

var realDrivers = map[string]realDriver{
	"scylla": {
		variable: "SCYLLA_DRIVER", mkfs: []string{"mkfs.xfs", "-q"}, mountOptions: "loop,prjquota",
		args: func(driver, node, socket, dir string) []string {
			return []string{"--driver-name=" + driver, "--node-name=" + node, "--listen=" + socket, "--volumes-dir=" + dir}
		},
		sidecarArgs: "--feature-gates=Topology=true --immediate-topology=false --capacity-poll-interval=30s --default-fstype=xfs",
	},
	"kubevirt": {
		variable: "KUBEVIRT_DRIVER", mkfs: []string{"mkfs.ext4", "-q", "-m0"}, mountOptions: "loop", thin: true,
		args: func(driver, node, socket, dir string) []string {
			return []string{"--drivername=" + driver, "--nodeid=" + node, "--endpoint=unix://" + socket, "--version=test", fmt.Sprintf(`--datadir=[{"name":"legacy","path":%q}]`, dir)}
		},
		sidecarArgs: "--feature-gates=Topology=true --capacity-for-immediate-binding=true --extra-create-metadata=true --immediate-topology=false --strict-topology=true",
	},
}

// realNode runs a real driver on a 512Mi disk, and returns the disk's directory. The driver has its own
// mount namespace, so that the disk goes with it, and its own network namespace, as it may listen on any port.
func (w *world) realNode(name string, d realDriver) (n *node, disk string) {
	n = w.bareNode(name, "0", flags(strings.Fields(d.sidecarArgs)...))
	image, dir := filepath.Join(filepath.Dir(n.socket), "image"), w.TempDir()
	w.check(os.WriteFile(image, nil, 0o600))
	w.check(os.Truncate(image, bytesOf("512Mi")))
	must(exec.CommandContext(w.ctx, d.mkfs[0], append(slices.Clone(d.mkfs[1:]), image)...).Output())(w)
	process := must(w.control.StartProcess("driver-"+n.name, cluster.Command{Path: "unshare", Args: append(
		[]string{"--mount", "--net", "sh", "-c", `{ mount -o "$1" "$2" "$3" || mount -o loop "$2" "$3"; } && shift 3 && exec "$@"`, "sh", d.mountOptions, image, dir, os.Getenv(d.variable)},
		d.args(w.driver, n.name, n.socket, dir)...,
	)}))(w)
	w.logs["driver on "+n.name] = process

	client := must(csiclient.New(n.socket, time.Second, nil))(w)
	defer client.Close() //nolint:errcheck // Nothing is in flight.
	w.eventually("the driver to answer", func() bool {
		info, err := client.Info(w.ctx)
		n.config.NodeID, n.config.Topology = info.NodeID, info.Segment
		return err == nil
	})
	n.register()
	n.startSidecar(binary)
	w.eventually(n.name+" to publish its capacity", func() bool { return len(n.capacities()) > 0 })
	return n, fmt.Sprintf("/proc/%d/root%s", process.PID(), dir)
}

func volumesIn(w *world, disk string) (ids []string) {
	for _, entry := range must(os.ReadDir(disk))(w) {
		if entry.IsDir() && entry.Name() != "lost+found" {
			ids = append(ids, entry.Name())
		}
	}
	return ids
}

// fill writes to a volume until its disk is full.
func fill(w *world, volume string) {
	file := must(os.Create(filepath.Join(volume, "data")))(w)
	for _, size := range []int{1 << 20, 1 << 10} {
		for err := error(nil); err == nil; {
			_, err = file.Write(make([]byte, size))
		}
		_ = file.Sync() // The disk is full.
	}
	w.check(file.Close())
}

// This needs root, and a driver's binary in SCYLLA_DRIVER or KUBEVIRT_DRIVER.
func TestRealDriverFillsThePreferredNodeAndThenTheOthers(t *testing.T) {
	t.Parallel()
	for name, d := range realDrivers {
		t.Run(name, func(t *testing.T) {
			if os.Getenv(d.variable) == "" {
				t.Skip(d.variable + " is not set")
			}
			w := newWorld(t)
			w.class()
			w.trackCapacity()
			preferred, disk := w.realNode("a", d)
			_, second := w.realNode("b", d)
			_, third := w.realNode("c", d)
			scale := func(replicas, fitting int) {
				start := time.Now()
				w.statefulSet("db", replicas, w.podSpec("", prefers(preferred)), w.newClaim("data", "80Mi"), w.newClaim("logs", "80Mi"))
				var pods []corev1.Pod
				if !w.poll(time.Minute, func() bool {
					pods = must(w.api.CoreV1().Pods(w.name).List(w.ctx, metav1.ListOptions{FieldSelector: "spec.nodeName!="}))(w).Items
					return len(pods) == fitting
				}) {
					w.Fatalf("%d of the %d replicas that fit are placed", len(pods), fitting)
				}
				w.Logf("%d of %d replicas are placed after %s", fitting, replicas, time.Since(start).Round(100*time.Millisecond))
			}

			// A thick disk has room for five volumes, and so for two replicas.
			scale(1, 1)
			if d.thin {
				fill(w, filepath.Join(disk, volumesIn(w, disk)[0]))
				scale(7, 7)
				equal(w, "volumes on the full disk", len(volumesIn(w, disk)), 2)
			} else {
				scale(7, 6)
			}
			awaitEqual(w, "volumes without a PV", func() []string {
				volumes := slices.Concat(volumesIn(w, disk), volumesIn(w, second), volumesIn(w, third))
				pvs := must(w.api.CoreV1().PersistentVolumes().List(w.ctx, metav1.ListOptions{}))(w).Items
				return slices.DeleteFunc(volumes, func(id string) bool {
					return slices.ContainsFunc(pvs, func(v pv) bool { return v.Spec.CSI != nil && v.Spec.CSI.VolumeHandle == id })
				})
			}, nil)
		})
	}
}
