package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// A node has a driver in this process, and a sidecar process behind a proxy.
// Its name, its CSI node ID and its topology value all differ.
type node struct {
	w      *world
	name   string
	config driver.Config
	labels map[string]string
	taints []corev1.Taint
	args   []string

	socket  string
	driver  *driver.Driver
	proxy   *cluster.Proxy
	sidecar *cluster.Sidecar
	// snapshotter is nil until a test takes a snapshot on the node.
	snapshotter *cluster.Process
	// real is nil unless somebody else's driver takes the place of the test's.
	real *realDisk
	// kubelet is nil unless the test runs pods.
	kubelet *cluster.Kubelet
}

type nodeOption func(*node)

func flags(args ...string) nodeOption       { return func(n *node) { n.args = append(n.args, args...) } }
func labelled(key, value string) nodeOption { return func(n *node) { n.labels[key] = value } }
func tainted(key string) nodeOption {
	return func(n *node) {
		n.taints = append(n.taints, corev1.Taint{Key: key, Effect: corev1.TaintEffectNoSchedule})
	}
}
func like(profile string) nodeOption                  { return func(n *node) { n.config.Profile = profile } }
func configured(edit func(*driver.Config)) nodeOption { return func(n *node) { edit(&n.config) } }

var (
	follower   = flags("--coordinator=false")
	stableIDs  = configured(func(c *driver.Config) { c.StableIDs = true })
	noTopology = configured(func(c *driver.Config) { c.Topology = nil })
	noListing  = configured(func(c *driver.Config) { c.NoListVolumes = true })
)

func bytesOf(size string) int64 {
	quantity := resource.MustParse(size)
	return quantity.Value()
}

// node adds a node whose driver and sidecar are up.
func (w *world) node(name, size string, options ...nodeOption) *node {
	w.Helper()
	n := w.bareNode(name, size, options...)
	n.start()
	return n
}

// bareNode adds a node on which nothing runs yet.
func (w *world) bareNode(name, size string, options ...nodeOption) *node {
	w.Helper()
	n := w.driverOn(name, size, options...)
	w.check(w.control.AddNode(w.ctx, n.name, n.labels, n.taints...))
	return n
}

// driverOn sets up the world's driver for a node, and starts nothing.
func (w *world) driverOn(name, size string, options ...nodeOption) *node {
	w.Helper()
	socket := must(w.control.NewSocket())(w)
	n := &node{w: w, name: w.name + "-" + name, socket: socket, labels: map[string]string{"world": w.name, "nick": name[:min(len(name), 20)]}}
	n.config = driver.Config{
		Name: w.driver, NodeID: "id/" + name, Topology: map[string]string{w.topologyKey(): "at-" + n.labels["nick"]},
		Dir: filepath.Join(filepath.Dir(socket), "disk"), Pools: map[string]int64{driver.DefaultPool: bytesOf(size)}, NoSync: true,
	}
	for _, option := range options {
		option(n)
	}
	n.driver, n.proxy = must(driver.New(n.config))(w), w.proxy()
	w.Cleanup(func() { n.driver.Stop() })
	return n
}

func (n *node) start() {
	n.w.Helper()
	n.serve()
	n.register()
	n.startSidecar(binary)
	n.awaitReady()
}

func (n *node) serve() { n.w.check(n.driver.Serve(n.socket)) }

func (n *node) register() {
	n.w.check(n.w.control.Register(n.w.ctx, n.name, n.w.driver, n.config.NodeID, n.config.Topology))
}

func (n *node) startSidecar(program string) {
	n.sidecar = must(n.w.control.StartSidecar(n.w.ctx, cluster.SidecarOptions{
		Binary: program, Node: n.name, Socket: n.socket, Kubeconfig: n.proxy.Kubeconfig, Namespace: n.w.name, HTTP: true,
		Args: slices.Concat([]string{"--retry-interval-start=200ms"}, n.w.args, n.args),
	}))(n.w)
	n.w.logs[fmt.Sprint(n.name, " at ", n.sidecar.Address)] = n.sidecar.Process
}

func (n *node) awaitReady() {
	n.w.Helper()
	n.w.eventually(n.name+" to be ready", func() bool {
		_, err := n.sidecar.Get(n.w.ctx, "/readyz")
		return err == nil
	})
}

func (n *node) restartSidecar() {
	n.w.Helper()
	n.w.check(n.sidecar.Restart())
	n.awaitReady()
}

// remove deletes the Node, and rejoin registers it anew.
func (n *node) remove() { n.w.check(n.w.control.DeleteNode(n.w.ctx, n.name)) }

func (n *node) rejoin() {
	n.w.eventually("the old CSINode to go", func() bool {
		_, err := n.w.api.StorageV1().CSINodes().Get(n.w.ctx, n.name, metav1.GetOptions{})
		return err != nil
	})
	n.w.check(n.w.control.AddNode(n.w.ctx, n.name, n.labels))
	n.register()
}

// powerOff ends everything on the node, and tells nobody.
func (n *node) powerOff() {
	n.sidecar.Kill()
	if n.kubelet != nil {
		n.kubelet.Stop()
	}
	if n.snapshotter != nil {
		n.snapshotter.Kill()
	}
	n.driver.Stop()
}

func (n *node) object() *corev1.Node {
	return must(n.w.api.CoreV1().Nodes().Get(n.w.ctx, n.name, metav1.GetOptions{}))(n.w)
}

func (n *node) edit(edit func(*corev1.Node)) {
	n.w.check(n.w.control.UpdateNode(n.w.ctx, n.name, func(node *corev1.Node) error { edit(node); return nil }))
}

func (n *node) has(label string) bool { return n.object().Labels[label] == "true" }

func (n *node) awaitLabel(label string, want bool) {
	n.w.Helper()
	n.w.eventually(fmt.Sprintf("label %s on %s to be %t", label, n.name, want), func() bool { return n.has(label) == want })
}

func (n *node) volumes() []driver.Volume {
	if n.real != nil {
		return n.real.volumes()
	}
	return n.driver.Volumes()
}

func (n *node) awaitVolumes(want int) {
	n.w.Helper()
	n.w.eventually(fmt.Sprintf("%d volumes on %s", want, n.name), func() bool { return len(n.volumes()) == want })
}

func (n *node) creates() []*csi.CreateVolumeRequest {
	return driver.Calls[*csi.CreateVolumeRequest](n.driver)
}
func (n *node) deletes() []*csi.DeleteVolumeRequest {
	return driver.Calls[*csi.DeleteVolumeRequest](n.driver)
}

// hold blocks calls of a method until release is called, before or after their effect.
func (n *node) hold(method string, afterEffect bool) (awaitCall, release func()) {
	gate, reached := make(chan struct{}), make(chan struct{})
	arrive := sync.OnceFunc(func() { close(reached) })
	remove := n.driver.Inject(method, driver.Fault{Hold: gate, AfterEffect: afterEffect, Reached: func(any) { arrive() }})
	return func() {
		n.w.Helper()
		n.w.eventually("a call of "+method+" on "+n.name, func() bool {
			select {
			case <-reached:
				return true
			default:
				return false
			}
		})
	}, sync.OnceFunc(func() { remove(); close(gate) })
}

// writes returns the sidecar's writes to a resource.
func (n *node) writes(resource string) []cluster.Request {
	return slices.DeleteFunc(n.proxy.Requests(), func(r cluster.Request) bool { return r.Method == http.MethodGet || r.Resource != resource })
}

// requestsAbout counts the sidecar's requests whose path has part.
func (n *node) requestsAbout(part string) int {
	return len(slices.DeleteFunc(n.proxy.Requests(), func(r cluster.Request) bool { return !strings.Contains(r.Path, part) }))
}

func (n *node) journalDir() string {
	return filepath.Join(filepath.Dir(n.socket), "csi-node-provisioner", n.w.driver)
}

func (n *node) records() []string {
	return must(filepath.Glob(filepath.Join(n.journalDir(), "*.json")))(n.w)
}

func (n *node) awaitSettled() {
	n.w.Helper()
	n.w.eventually("the journal of "+n.name+" to be empty", func() bool { return len(n.records()) == 0 })
}

// file returns the path of a file in the volume with this name.
func (n *node) file(volume string) string {
	n.w.Helper()
	volumes := n.driver.Volumes()
	i := slices.IndexFunc(volumes, func(v driver.Volume) bool { return v.Name == volume })
	if i < 0 {
		n.w.Fatalf("%s has no volume %s", n.name, volume)
	}
	return filepath.Join(volumes[i].Path, "data")
}

func (n *node) write(volume, data string) {
	n.w.check(os.WriteFile(n.file(volume), []byte(data), 0o600))
}
func (n *node) read(volume string) string { return string(must(os.ReadFile(n.file(volume)))(n.w)) }

func (n *node) capacities() (found []storagev1.CSIStorageCapacity) {
	for _, c := range must(n.w.api.StorageV1().CSIStorageCapacities(n.w.name).List(n.w.ctx, metav1.ListOptions{}))(n.w).Items {
		if managedBy := c.Labels["csi.storage.k8s.io/managed-by"]; managedBy == "external-provisioner-"+n.name {
			found = append(found, c)
		}
	}
	return found
}

// awaitCapacity waits for the node to have one capacity object, of this size.
func (n *node) awaitCapacity(size string) storagev1.CSIStorageCapacity {
	n.w.Helper()
	var found []storagev1.CSIStorageCapacity
	n.w.eventually(n.name+" to advertise "+size, func() bool {
		found = n.capacities()
		return len(found) == 1 && found[0].Capacity.Value() == bytesOf(size)
	})
	return found[0]
}

// report returns what the node's last heartbeat said.
func (n *node) report() string {
	lease, err := n.w.api.CoordinationV1().Leases(n.w.name).Get(n.w.ctx, n.w.driver+"-node-"+n.name, metav1.GetOptions{})
	if err != nil {
		return ""
	}
	return lease.Annotations[ours+"report"]
}
