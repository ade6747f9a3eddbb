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

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// A realDriver is somebody else's driver, whose binary an environment variable names. Each keeps a volume in a directory that is named by its ID.
type realDriver struct {
	variable string
	// mkfs and mountOptions give it the file system that it needs. Where the kernel lacks
	// those options the disk is mounted without, for a build that does not ask for them.
	mkfs         []string
	mountOptions string
	args         func(driver, node, socket, dir string) []string
	// sidecarArgs and parameters are those of its own manifests.
	sidecarArgs string
	parameters  map[string]string
	// thin volumes take up only what is written to them.
	thin               bool
	snapshots, resizes bool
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
		variable: "KUBEVIRT_DRIVER", mkfs: []string{"mkfs.ext4", "-q", "-m0"}, mountOptions: "loop", thin: true, snapshots: true,
		args: func(driver, node, socket, dir string) []string {
			pools := fmt.Sprintf(`[{"name":"legacy","path":%q,"snapshotPath":%q,"snapshotProvider":"reflink"}]`, dir, filepath.Join(filepath.Dir(dir), "snapshots"))
			return []string{"--drivername=" + driver, "--nodeid=" + node, "--endpoint=unix://" + socket, "--version=test", "--datadir=" + pools}
		},
		sidecarArgs: "--feature-gates=Topology=true --capacity-for-immediate-binding=true --extra-create-metadata=true --immediate-topology=false --strict-topology=true",
	},
	"host-path": {
		variable: "HOST_PATH_DRIVER", mkfs: []string{"mkfs.ext4", "-q", "-m0"}, mountOptions: "loop", snapshots: true, resizes: true,
		args: func(driver, node, socket, dir string) []string {
			return []string{"--drivername=" + driver, "--nodeid=" + node, "--endpoint=unix://" + socket, "--statedir=" + dir, "--capacity=fast=448Mi"}
		},
		sidecarArgs: "--feature-gates=Topology=true --strict-topology=true --immediate-topology=false --worker-threads=5",
		parameters:  map[string]string{"kind": "fast"},
	},
}

// withRealDrivers runs a test for each driver whose binary is named. That needs root.
func withRealDrivers(t *testing.T, test func(*testing.T, realDriver)) {
	t.Parallel()
	for name, d := range realDrivers {
		t.Run(name, func(t *testing.T) {
			if os.Getenv(d.variable) == "" {
				t.Skip(d.variable + " is not set")
			}
			test(t, d)
		})
	}
}

// A realDisk has 512Mi. It is mounted only in the namespace of its holder, and so goes with that.
type realDisk struct {
	realDriver
	holder, process *cluster.Process
	// dir has the volumes, as the holder sees it.
	dir string
}

func (w *world) newRealDisk(d realDriver) *realDisk {
	image, mountPoint := filepath.Join(w.TempDir(), "image"), w.TempDir()
	w.check(os.WriteFile(image, nil, 0o600))
	w.check(os.Truncate(image, bytesOf("512Mi")))
	must(exec.CommandContext(w.ctx, d.mkfs[0], append(slices.Clone(d.mkfs[1:]), image)...).Output())(w)
	const hold = `{ mount -o "$1" "$2" "$3" || mount -o loop "$2" "$3"; } && mkdir "$3/volumes" && exec sleep infinity`
	disk := &realDisk{realDriver: d, dir: filepath.Join(mountPoint, "volumes")}
	disk.holder = must(w.control.StartProcess("disk", cluster.Command{Path: "unshare", Args: []string{"--mount", "sh", "-c", hold, "sh", d.mountOptions, image, mountPoint}}))(w)
	w.Cleanup(disk.holder.Kill)
	w.eventually("the disk to be mounted", func() bool {
		_, err := os.Stat(disk.path())
		return err == nil
	})
	return disk
}

// path is dir as the tests see it.
func (d *realDisk) path() string { return fmt.Sprintf("/proc/%d/root%s", d.holder.PID(), d.dir) }

func (d *realDisk) volumes() (volumes []driver.Volume) {
	entries, _ := os.ReadDir(d.path()) // The disk has gone with its test.
	for _, entry := range entries {
		if entry.IsDir() {
			volumes = append(volumes, driver.Volume{ID: entry.Name(), Path: filepath.Join(d.path(), entry.Name())})
		}
	}
	return volumes
}

// realNode adds a node with a real driver on a new disk.
func (w *world) realNode(name string, d realDriver) *node {
	n := w.nodeWith(name, w.newRealDisk(d))
	n.startReal()
	return n
}

func (w *world) nodeWith(name string, disk *realDisk) *node {
	n := w.bareNode(name, "0", flags(strings.Fields(disk.sidecarArgs)...), flags("--enable-resize"))
	n.real = disk
	return n
}

// startReal gives the driver a network namespace of its own, as it may listen on any port.
func (n *node) startReal() {
	w, disk := n.w, n.real
	enter := []string{"--mount", "--target", fmt.Sprint(disk.holder.PID()), "unshare", "--net", os.Getenv(disk.variable)}
	disk.process = must(w.control.StartProcess("driver-"+n.name, cluster.Command{Path: "nsenter", Args: append(enter, disk.args(w.driver, n.name, n.socket, disk.dir)...)}))(w)
	w.logs["driver on "+n.name] = disk.process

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
}
