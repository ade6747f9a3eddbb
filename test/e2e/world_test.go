package e2e

import (
	"context"
	"fmt"
	"math"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"google.golang.org/protobuf/testing/protocmp"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// The public names are spelled out, so that a change to one fails a test.
const (
	selectedNode    = "volume.kubernetes.io/selected-node"
	routeLabel      = "csi-node-provisioner.io/node"
	volumeFinalizer = "external-provisioner.volume.kubernetes.io/finalizer"
	ours            = "csi-node-provisioner.io/"
	metric          = "csi_node_provisioner_"

	// Something must go on not happening for aMoment if a watch event or a first retry would bring it about,
	// and for aWhile if a timer would. Where a later step shows that the decision is made, wait for that instead.
	aMoment = time.Second
	aWhile  = 3 * time.Second
)

// patience is far beyond what anything should take: speed is for benchmarks.
var patience = 90 * time.Second

// brisk shortens the timers that tests of failure wait for.
var brisk = []string{"--heartbeat-interval=3s", "--rescue-grace=3s"}

var worlds atomic.Int32

// A world is one test's share of a control plane. Its name is also its namespace's.
type world struct {
	testing.TB
	ctx     context.Context
	control *cluster.Cluster
	api     kubernetes.Interface
	name    string
	driver  string
	// args go to every sidecar, which acts as account if that is set.
	args    []string
	account *rest.Config
	logs    map[string]*cluster.Process
	// cleanups wait for finish, so that checkExplanations finds a world that still runs.
	cleanups []func()
}

func newWorld(t *testing.T, args ...string) *world {
	t.Parallel()
	return worldFor(t, args...)
}

func worldFor(t testing.TB, args ...string) *world {
	number := int(worlds.Add(1))
	return worldOn(t, &controlPlanes[number%len(controlPlanes)], fmt.Sprint("w", number), args...)
}

// startControlPlanes starts them all in the background. A test that runs alone on one core can leave the other to that.
func startControlPlanes(t *testing.T) {
	var starting sync.WaitGroup
	t.Cleanup(starting.Wait)
	for i := range controlPlanes {
		starting.Go(func() { _, _ = controlPlanes[i].get() }) // The tests that use it get the error.
	}
}

// privateWorld has a control plane of its own, for a test that takes it back in time.
func privateWorld(t *testing.T, args ...string) *world {
	t.Parallel()
	plane := &controlPlane{}
	t.Cleanup(func() {
		if err := plane.stop(); err != nil {
			t.Error(err)
		}
	})
	return worldOn(t, plane, "private", args...)
}

func worldOn(t testing.TB, plane *controlPlane, name string, args ...string) *world {
	ctx, cancel := context.WithCancel(context.WithoutCancel(t.Context()))
	w := &world{TB: t, ctx: ctx, name: name, driver: name + ".example.com", args: args, logs: map[string]*cluster.Process{}}
	w.control = must(plane.get())(w)
	w.api = w.control.Client
	must(w.api.CoreV1().Namespaces().Create(w.ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}))(w)
	w.eventually("the default service account", func() bool {
		_, err := w.api.CoreV1().ServiceAccounts(name).Get(w.ctx, "default", metav1.GetOptions{})
		return err == nil
	})
	t.Cleanup(w.finish)
	t.Cleanup(cancel)
	t.Cleanup(w.checkExplanations)
	return w
}

// Cleanup is that of testing.TB, but runs after the world's last check.
func (w *world) Cleanup(f func()) { w.cleanups = append(w.cleanups, f) }

func (w *world) finish() {
	w.ctx = context.Background()
	for _, cleanup := range slices.Backward(w.cleanups) {
		cleanup()
	}
	for name, process := range w.logs {
		process.Kill()
		for _, sign := range []string{"panic", "DATA RACE"} {
			if _, report, found := strings.Cut(process.Log(), sign); found {
				w.Errorf("%s: %s%.4000s", name, sign, report)
			}
		}
		if w.Failed() {
			w.Logf("log of %s:\n%s", name, process.LogTail(25))
		}
	}
	if list, err := w.api.CoreV1().Events(w.name).List(w.ctx, metav1.ListOptions{}); w.Failed() && err == nil {
		for _, e := range list.Items {
			w.Logf("event on %s: %s x%d: %s", e.InvolvedObject.Name, e.Reason, e.Count, e.Message)
		}
	}
	// Pending pods would keep the shared scheduler busy, and other tests' coordinators count them.
	_ = w.api.CoreV1().Pods(w.name).DeleteCollection(w.ctx, *metav1.NewDeleteOptions(0), metav1.ListOptions{})
}

// must turns a call's results into its value, or ends the test: must(f())(w).
func must[T any](value T, err error) func(*world) T {
	return func(w *world) T {
		w.Helper()
		w.check(err)
		return value
	}
}

func (w *world) check(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

// poll looks less often the longer it has waited, as the tests' own requests are much of the API server's load.
func (w *world) poll(limit time.Duration, done func() bool) bool {
	ctx, cancel := context.WithTimeout(w.ctx, limit)
	defer cancel()
	pace := wait.Backoff{Duration: 50 * time.Millisecond, Factor: 1.25, Steps: math.MaxInt32, Cap: 400 * time.Millisecond}
	return pace.DelayFunc().Until(ctx, true, true, func(context.Context) (bool, error) { return done(), nil }) == nil
}

func (w *world) eventually(what string, holds func() bool) {
	w.Helper()
	if !w.poll(patience, holds) {
		w.Fatalf("gave up waiting for %s", what)
	}
}

func (w *world) throughout(period time.Duration, what string, holds func() bool) {
	w.Helper()
	if w.poll(period, func() bool { return !holds() }) {
		w.Fatalf("it stopped being true that %s", what)
	}
}

// slowly is throughout for long periods, in which it looks once a second.
func (w *world) slowly(period time.Duration, what string, holds func() bool) {
	w.Helper()
	if wait.PollUntilContextTimeout(w.ctx, time.Second, period, true, func(context.Context) (bool, error) { return !holds(), nil }) == nil {
		w.Fatalf("it stopped being true that %s", what)
	}
}

func diff[T any](got, want T) string {
	return cmp.Diff(want, got, protocmp.Transform(), cmpopts.EquateEmpty())
}

func equal[T any](w *world, what string, got, want T) {
	w.Helper()
	if diff := diff(got, want); diff != "" {
		w.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// awaitEqual is equal for what lags behind: heartbeats, events and metrics.
func awaitEqual[T any](w *world, what string, read func() T, want T) {
	w.Helper()
	var got T
	w.poll(patience, func() bool {
		got = read()
		return diff(got, want) == ""
	})
	equal(w, what, got, want)
}

func (w *world) contains(text string, parts ...string) {
	w.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			w.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// since skips a test of something that Kubernetes lacks before a release.
func (w *world) since(release string) {
	if !cluster.AtLeast(release) {
		w.Skipf("it needs Kubernetes %s", release)
	}
}

func (w *world) readyLabel() string  { return "ready.csi-node-provisioner.io/" + w.driver }
func (w *world) topologyKey() string { return w.driver + "/node" }

// trackCapacity has the scheduler go by the published capacity.
func (w *world) trackCapacity() {
	object := &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: w.driver}, Spec: storagev1.CSIDriverSpec{StorageCapacity: new(true)}}
	must(w.api.StorageV1().CSIDrivers().Create(w.ctx, object, metav1.CreateOptions{}))(w)
}

// events returns the events with a reason about the named claim, PV, class or node.
func (w *world) events(about, reason string) (found []corev1.Event) {
	selector := metav1.ListOptions{FieldSelector: "involvedObject.name=" + about + ",reason=" + reason}
	for _, namespace := range []string{w.name, metav1.NamespaceDefault} { // The second has those about objects without a namespace.
		found = append(found, must(w.api.CoreV1().Events(namespace).List(w.ctx, selector))(w).Items...)
	}
	return found
}

// awaitEvent waits for an event whose message has all the parts, and returns that message.
func (w *world) awaitEvent(about, reason string, parts ...string) (message string) {
	w.Helper()
	w.eventually(fmt.Sprintf("a %s event on %s with %q", reason, about, parts), func() bool {
		return slices.ContainsFunc(w.events(about, reason), func(e corev1.Event) bool {
			message = e.Message
			return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(e.Message, part) })
		})
	})
	return message
}

// timesSaid counts events with their repeats.
func (w *world) timesSaid(about, reason string) (times int) {
	for _, e := range w.events(about, reason) {
		times += int(e.Count)
	}
	return times
}

// coordinator and standby return who holds the Lease of that role.
func (w *world) coordinator() string { return w.holder("coordinator") }
func (w *world) standby() string     { return w.holder("standby") }

func (w *world) holder(role string) string {
	lease, err := w.api.CoordinationV1().Leases(w.name).Get(w.ctx, w.driver+"-"+role, metav1.GetOptions{})
	if err != nil {
		return ""
	}
	return *lease.Spec.HolderIdentity
}

// startCoordinator runs a coordinator on its own, behind a proxy.
func (w *world) startCoordinator(args ...string) (*cluster.Sidecar, *cluster.Proxy) {
	return w.startCoordinatorOf(binary, args...)
}

func (w *world) startCoordinatorOf(program string, args ...string) (*cluster.Sidecar, *cluster.Proxy) {
	proxy, address := w.proxy(), must(w.control.FreeAddress())(w)
	process := must(w.control.StartProcess("coordinator", cluster.Command{
		Path: program, Env: []string{"NAMESPACE=" + w.name},
		Args: slices.Concat([]string{"coordinator", "--driver", w.driver, "--kubeconfig", proxy.Kubeconfig, "--http-endpoint", address}, args),
	}))(w)
	w.logs["coordinator at "+address] = process
	return &cluster.Sidecar{Process: process, Address: address}, proxy
}

func (w *world) proxy() *cluster.Proxy {
	config := w.account
	if config == nil {
		config = w.control.Config
	}
	return must(w.control.StartProxy(config))(w)
}

func (w *world) awaitMetric(of *cluster.Sidecar, name string, want float64) {
	w.Helper()
	w.eventually(fmt.Sprintf("%s to be %v", name, want), func() bool {
		got, err := of.Metric(w.ctx, name, nil)
		return err == nil && got == want
	})
}

// queued returns how many keys a process has put in one of its work queues.
func (w *world) queued(of *cluster.Sidecar, queue string) float64 {
	w.Helper()
	return must(of.Metric(w.ctx, "workqueue_adds_total", map[string]string{"name": queue}))(w)
}

// awaitDrained waits until a work queue has had more than before keys, and has finished with them all.
func (w *world) awaitDrained(of *cluster.Sidecar, queue string, before float64) {
	w.Helper()
	w.eventually("queue "+queue+" to be drained", func() bool {
		// This is read first, so that a key that comes in between counts as unfinished.
		finished, err := of.Metric(w.ctx, "workqueue_work_duration_seconds", map[string]string{"name": queue})
		return err == nil && finished > before && finished == w.queued(of, queue)
	})
}

func (w *world) kubectl(args ...string) (string, error) {
	program := must(cluster.KubernetesBinary(w.ctx, "kubectl"))(w)
	args = append(args, "--kubeconfig", w.control.Kubeconfig, "--cache-dir", w.control.Dir+"/kubectl", "-n", w.name)
	out, err := exec.CommandContext(w.ctx, program, args...).CombinedOutput()
	return string(out), err
}

// command runs a subcommand against the world's namespace.
func (w *world) command(args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(w.ctx, 2*patience)
	defer cancel()
	out, err := exec.CommandContext(ctx, cli, append(args, "--kubeconfig", w.control.Kubeconfig, "-n", w.name)...).CombinedOutput()
	return string(out), err
}
