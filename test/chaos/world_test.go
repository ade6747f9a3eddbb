package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const (
	domain     = "csi-node-provisioner.io"
	seedLabel  = "chaos.example.com/seed"
	classLabel = "chaos.example.com/class"
	mib        = 1 << 20
	ample      = 1 << 40
	// scarcePool fills up on the first node, so that claims are turned away.
	scarcePool = "scarce"
)

var sidecarArgs = []string{
	"--heartbeat-interval=1s", "--rescue-grace=2s", "--lost-node-grace=2s", "--timeout=1s",
	"--retry-interval-start=100ms", "--retry-interval-max=2s", "--capacity-poll-interval=1s",
	"--enable-resize", "--enable-modify", "--extra-create-metadata", "--mover-image=" + cluster.MoverImage, "--blocker-image=blocker",
	"--kube-api-qps=100", "--kube-api-burst=200", "--kube-api-capacity-qps=20", "-v=2",
}

// A world is one seed's driver, nodes and namespace. One goroutine drives it.
type world struct {
	t     *testing.T
	plane *plane
	api   typedcorev1.CoreV1Interface
	seed  uint64
	// name is the namespace, and the prefix of all that has none.
	name, driver string
	// Faults and workloads have their own dice, so that neither shifts the other's.
	faultDice, workDice *rand.Rand
	// config has the world's profile, and what else all of its drivers share.
	config driver.Config

	now       int // In ticks.
	nodes     []*node
	lost      *node
	goneNames []string
	wounds    []wound
	deck      []fault
	struck    tally
	claims    []*claim
	workloads []workload
	diary     []string
	moves     int
	drain     *drain
	drains    tally
	slowest   time.Duration // To converge.
}

type node struct {
	name        string
	formerNames []string
	formerLogs  string
	adopting    bool // The last attempt failed.
	stateDir    string
	driver      *cluster.Driver
	sidecar     *cluster.Sidecar
	proxy       *cluster.Proxy
	kubelet     *cluster.Kubelet
}

// A class is a StorageClass, less the world's prefix.
type class struct {
	name, pool                               string
	immediate, retain, expendable, everyNode bool
}

func (c class) movable() bool {
	return c == lateClass || c == immediateClass || c == retainClass || c == followingClass
}

var (
	lateClass       = class{name: "late"}
	immediateClass  = class{name: "immediate", immediate: true}
	retainClass     = class{name: "retain", retain: true}
	expendableClass = class{name: "expendable", expendable: true}
	followingClass  = class{name: "following"}
	scarceClass     = class{name: "scarce", pool: scarcePool}
	copiesClass     = class{name: "copies", immediate: true, everyNode: true}
	keptCopiesClass = class{name: "kept-copies", immediate: true, everyNode: true, retain: true}
)

// attributesClasses each set the parameter iops to their own name.
var attributesClasses = []string{"slow", "fast", "fastest"}

// departures are what real drivers do that bears on moves. Each goes with the profile of the same
// index, so mind the order: the azure profile cannot work with IDs that lack its node.
var departures = []struct {
	name  string
	apply func(*driver.Config)
}{
	{"failed clones left", func(c *driver.Config) { c.LeaveFailedClones = true }},
	{"no departure", func(*driver.Config) {}},
	{"no quotas", func(c *driver.Config) { c.NoQuotas = true }},
	{"any ID confirmed", func(c *driver.Config) { c.ConfirmAnyID = true }},
	{"names as IDs", func(c *driver.Config) { c.NamesAsIDs = true }},
	{"repeated clones refused", func(c *driver.Config) { c.RefuseRepeatedClones = true }},
	{"IDs from claims", func(c *driver.Config) { c.IDsFromClaims = true }},
	// A driver that also reserved the whole disk would have one move fill a node.
	{"whole disks", func(c *driver.Config) { c.WholeDisk, c.NoQuotas = true, true }},
}

func newWorld(t *testing.T, p *plane, seed uint64) *world {
	name := fmt.Sprint("s", seed)
	w := &world{
		t: t, plane: p, api: p.Client.CoreV1(), seed: seed, name: name, driver: name + ".chaos.example.com",
		faultDice: rand.New(rand.NewPCG(seed, 1)), workDice: rand.New(rand.NewPCG(seed, 2)),
	}
	// Consecutive seeds take the profiles in turn.
	profiles := driver.Profiles()
	var err error
	w.config, err = driver.Config{
		Name: w.driver, Profile: profiles[seed%uint64(len(profiles))], StableIDs: seed/8%2 == 0, NoListVolumes: seed%3 == 1, NoSync: true,
	}.WithProfile()
	must(t, err)
	departure := departures[seed%uint64(len(departures))]
	departure.apply(&w.config)
	t.Logf("seed %d: profile %s, %s, stable IDs and every-node volumes %t, ListVolumes %t",
		seed, w.config.Profile, departure.name, w.config.StableIDs, !w.config.NoListVolumes)
	create(w, w.api.Namespaces().Create, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}})
	create(w, p.Client.StorageV1().CSIDrivers().Create, &storagev1.CSIDriver{
		ObjectMeta: metav1.ObjectMeta{Name: w.driver},
		Spec:       storagev1.CSIDriverSpec{AttachRequired: new(false), StorageCapacity: new(true)},
	})
	for _, c := range []class{lateClass, immediateClass, retainClass, expendableClass, followingClass, scarceClass, copiesClass, keptCopiesClass} {
		create(w, p.Client.StorageV1().StorageClasses().Create, w.storageClass(c))
	}
	for _, name := range attributesClasses {
		if !cluster.AtLeast("1.34") {
			break
		}
		create(w, p.Client.StorageV1().VolumeAttributesClasses().Create, &storagev1.VolumeAttributesClass{
			ObjectMeta: metav1.ObjectMeta{Name: w.name + "-" + name}, DriverName: w.driver, Parameters: map[string]string{"iops": name},
		})
	}
	w.addNode("a", 3*mib)
	w.addNode("b", ample)
	w.addNode("c", ample)
	w.insist("wait for a coordinator", func(context.Context) error {
		_, err := w.coordinator()
		return err
	})
	return w
}

func (w *world) storageClass(c class) *storagev1.StorageClass {
	object := &storagev1.StorageClass{
		ObjectMeta:           metav1.ObjectMeta{Name: w.name + "-" + c.name, Annotations: map[string]string{}},
		Provisioner:          w.driver,
		AllowVolumeExpansion: new(true),
		AllowedTopologies: []corev1.TopologySelectorTerm{{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{
			{Key: "ready." + domain + "/" + w.driver, Values: []string{"true"}},
		}}},
	}
	if !c.immediate {
		object.VolumeBindingMode = new(storagev1.VolumeBindingWaitForFirstConsumer)
	}
	if c.retain {
		object.ReclaimPolicy = new(corev1.PersistentVolumeReclaimRetain)
	}
	if c.pool != "" {
		object.Parameters = map[string]string{driver.PoolParameter: c.pool}
	}
	if c.expendable {
		object.Annotations[domain+"/on-node-loss"] = "delete"
	}
	if c.movable() {
		object.Annotations[domain+"/move"] = "allowed"
	}
	if c == followingClass {
		object.Annotations[domain+"/on-drain"] = "move"
	}
	if c.everyNode {
		object.Annotations[domain+"/every-node"] = "allowed"
	}
	return object
}

func (w *world) addNode(suffix string, scarce int64) {
	n := &node{name: w.name + "-" + suffix}
	config := w.config
	config.Pools = map[string]int64{driver.DefaultPool: ample, scarcePool: scarce}
	w.boot(n, config)
	w.t.Cleanup(n.stop)
	w.nodes = append(w.nodes, n)
}

// boot registers a node and starts it, on the disk and the state that it has, if any.
func (w *world) boot(n *node, config driver.Config) {
	config.NodeID, config.Topology = cmp.Or(config.NodeID, "id-"+n.name), map[string]string{w.driver + "/node": n.name}
	w.insist("add node "+n.name, func(ctx context.Context) error {
		if err := w.plane.AddNode(ctx, n.name, map[string]string{seedLabel: w.name}); err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
		err := w.plane.Register(ctx, n.name, w.driver, config.NodeID, config.Topology)
		if apierrors.IsNotFound(err) { // The API server went down between the Node and its CSINode.
			return errors.Join(err, w.plane.DeleteNode(ctx, n.name))
		}
		return err
	})

	var err error
	n.driver, err = w.plane.StartDriver(w.t.Context(), config, "--lose-replies=0.15", "--fail-while="+w.sickFile(n), fmt.Sprint("--seed=", w.faultDice.Uint64()))
	must(w.t, err)
	w.insist("start the kubelet of "+n.name, func(ctx context.Context) (err error) {
		n.kubelet, err = w.plane.StartKubelet(ctx, cluster.KubeletOptions{Node: n.name, Volumes: n.driver.Volumes, Workload: idle})
		return err
	})
	n.proxy, err = w.plane.StartProxy(w.plane.Config)
	must(w.t, err)
	n.stateDir = cmp.Or(n.stateDir, filepath.Join(filepath.Dir(n.driver.Socket), "state"))
	if *noJournal {
		n.stateDir = filepath.Join(n.proxy.Kubeconfig, "state") // Not even root can make a directory in a file.
	}
	n.sidecar, err = w.plane.StartSidecar(w.t.Context(), cluster.SidecarOptions{
		Node: n.name, Socket: n.driver.Socket, Kubeconfig: n.proxy.Kubeconfig, Namespace: w.name,
		Args: slices.Concat(sidecarArgs, []string{"--state-dir=" + n.stateDir}),
	})
	must(w.t, err)
}

// idle is a pod that only gets Ready, which a move waits for.
func idle(context.Context, map[string]string) {}

// adopt runs the command of that name for a node.
func (w *world) adopt(ctx context.Context, n *node) error {
	binary, err := cluster.Build(ctx, cluster.SidecarPackage)
	if err != nil {
		return err
	}
	if out, err := exec.CommandContext(ctx, binary, "adopt", n.name, "--yes", "--kubeconfig", w.plane.Kubeconfig).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

// sickFile is the file that makes a node's creates fail for as long as it exists.
func (w *world) sickFile(n *node) string { return filepath.Join(w.plane.Dir, n.name+"-is-sick") }

func (n *node) stop() {
	n.kubelet.Stop()
	n.sidecar.Kill()
	n.driver.Kill()
}

// coordinator returns the node that holds the coordinator's Lease.
func (w *world) coordinator() (*node, error) {
	lease, err := w.plane.Client.CoordinationV1().Leases(w.name).Get(w.t.Context(), w.driver+"-coordinator", metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	for _, n := range w.nodes {
		if holder := lease.Spec.HolderIdentity; holder != nil && *holder == "node/"+n.name {
			return n, nil
		}
	}
	return nil, fmt.Errorf("no live node holds Lease %s", lease.Name)
}

// insist repeats a step until it works: any seed may restart the API server.
func (w *world) insist(what string, step func(context.Context) error) {
	w.t.Helper()
	var last error
	err := wait.PollUntilContextTimeout(w.t.Context(), 100*time.Millisecond, 3*time.Minute, true, func(ctx context.Context) (bool, error) {
		last = step(ctx)
		return last == nil, nil
	})
	if err != nil {
		w.t.Fatalf("seed %d: %s: %v", w.seed, what, last)
	}
}

func create[T metav1.Object](w *world, call func(context.Context, T, metav1.CreateOptions) (T, error), object T) {
	w.insist("create "+object.GetName(), func(ctx context.Context) error {
		if _, err := call(ctx, object, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
			return err
		}
		return nil
	})
}

func (w *world) delete(call func(context.Context, string, metav1.DeleteOptions) error, name string) {
	w.insist("delete "+name, func(ctx context.Context) error {
		return unlessGone(call(ctx, name, metav1.DeleteOptions{}))
	})
}

func unlessGone(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func pick[T any](dice *rand.Rand, among []T) T { return among[dice.IntN(len(among))] }
