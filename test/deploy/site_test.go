package deploy

import (
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const (
	gi          = 1 << 30
	topologyKey = "example.com/host"
	// siteLabel keeps each site's DaemonSet on its own nodes.
	siteLabel = "example.com/site"
)

// A site is one test's share of the cluster: a namespace, a driver and its nodes.
type site struct {
	*cluster.Cluster
	t *testing.T
	// name is that of the namespace, the Helm release and the main class.
	name, driver string
	// noAttach has the drivers lack ControllerPublishVolume.
	noAttach bool
}

func newSite(t *testing.T, name string) *site {
	t.Helper()
	s := &site{Cluster: sharedCluster(t), t: t, name: name, driver: name + ".example.com"}
	s.apply("{apiVersion: v1, kind: Namespace, metadata: {name: $site}}")
	s.apply("{apiVersion: v1, kind: ServiceAccount, metadata: {name: default, namespace: $site}}")
	return s
}

// in returns the site as a subtest sees it.
func (s *site) in(t *testing.T) *site {
	sub := *s
	sub.t = t
	return &sub
}

// expand fills in $site and $driver.
func (s *site) expand(text string) string {
	return strings.NewReplacer("$site", s.name, "$driver", s.driver).Replace(text)
}

func (s *site) apply(manifests string) {
	s.t.Helper()
	must(s.t, s.Apply(s.t.Context(), "---\n"+s.expand(manifests)))
}

// install applies the chart with the example's values and these, and waits for its policy.
func (s *site) install(values string) {
	s.t.Helper()
	manifests, err := render(s.t, s.name, s.name, s.expand(`
driver: {name: $driver}
storageClasses: [{name: $site}]
daemonSet: {nodeSelector: {`+siteLabel+`: $site}}
sidecar: {extraArgs: [--heartbeat-interval=2s, --rescue-grace=3s]}
coordinator: {extraArgs: [--heartbeat-interval=2s, --rescue-grace=3s, --lost-node-grace=2s]}
`), s.expand(values))
	must(s.t, err)
	s.apply(manifests)

	// The binding for PVs is the last object applied.
	config, err := s.ServiceAccountConfig(s.t.Context(), s.name, s.name+"-sidecar", nil)
	must(s.t, err)
	probe := decode[corev1.PersistentVolume](s.t, volume("probe", s.driver, "a", "a"))
	eventually(s.t, func() error {
		_, err := kubernetes.NewForConfigOrDie(config).CoreV1().PersistentVolumes().Create(s.t.Context(), probe, metav1.CreateOptions{DryRun: dryRun})
		return expect(nil, strings.Contains(fmt.Sprint(err), "must be bound to a pod"), "the policy is not in force: %v", err)
	})
}

// A node has a driver with a 10Gi default pool, and no sidecar yet.
type node struct {
	name, socket string
	driver       *driver.Driver
}

func (s *site) addNode(name string, taints ...corev1.Taint) *node {
	s.t.Helper()
	must(s.t, s.AddNode(s.t.Context(), name, map[string]string{siteLabel: s.name, corev1.LabelOSStable: "linux", corev1.LabelArchStable: "amd64"}, taints...))
	return s.startDriver(name)
}

func (s *site) startDriver(name string) *node {
	s.t.Helper()
	// Neither the node ID nor the topology value may be taken for the node's name.
	topology := map[string]string{topologyKey: "host-" + route(name)[:min(len(name), 50)] + "-0"}
	d, err := driver.New(driver.Config{
		Name: s.driver, NodeID: "id-" + route(name), Topology: topology, Dir: s.t.TempDir(),
		Pools: map[string]int64{driver.DefaultPool: 10 * gi}, StableIDs: true, NoSync: true, PublishUnpublish: !s.noAttach,
	})
	must(s.t, err)
	socket, err := s.NewSocket()
	must(s.t, err)
	must(s.t, d.Serve(socket))
	s.t.Cleanup(d.Stop)
	must(s.t, s.Register(s.t.Context(), name, s.driver, "id-"+route(name), topology))
	return &node{name: name, socket: socket, driver: d}
}

// pod waits for the controllers to make a pod that matches.
func (s *site) pod(match func(*corev1.Pod) bool) (found *corev1.Pod) {
	s.t.Helper()
	eventually(s.t, func() error {
		pods, err := s.Client.CoreV1().Pods(s.name).List(s.t.Context(), metav1.ListOptions{})
		for i := range pods.Items {
			if pod := &pods.Items[i]; pod.DeletionTimestamp == nil && match(pod) {
				found = pod
			}
		}
		return expect(err, found != nil, "none of %d pods matches", len(pods.Items))
	})
	return found
}

func (s *site) sidecarPod(node string) *corev1.Pod {
	s.t.Helper()
	return s.pod(func(pod *corev1.Pod) bool {
		owner := metav1.GetControllerOf(pod)
		return pod.Spec.NodeName == node && owner != nil && owner.Kind == "DaemonSet"
	})
}

func (s *site) credentials(pod *corev1.Pod) *rest.Config {
	s.t.Helper()
	config, err := s.ServiceAccountConfig(s.t.Context(), s.name, pod.Spec.ServiceAccountName, pod)
	must(s.t, err)
	return config
}

func (s *site) startSidecar(n *node) *cluster.Sidecar {
	s.t.Helper()
	return s.startOurs(s.sidecarPod(n.name), "--csi-address="+n.socket)
}

// startSnapshotter runs csi-snapshotter with the token of the node's pod.
func (s *site) startSnapshotter(n *node) {
	s.t.Helper()
	proxy, err := s.StartProxy(s.credentials(s.sidecarPod(n.name)))
	must(s.t, err)
	process, err := s.StartSnapshotter(s.t.Context(), n.name, n.socket, proxy.Kubeconfig)
	must(s.t, err)
	s.t.Cleanup(func() {
		if process.Kill(); s.t.Failed() {
			s.t.Logf("csi-snapshotter on node %s:\n%s", n.name, process.LogTail(25))
		}
	})
}

func (s *site) startCoordinator() *cluster.Sidecar {
	s.t.Helper()
	address, err := s.FreeAddress() // All sites share this machine's ports.
	must(s.t, err)
	return s.startOurs(s.coordinatorPod(), "--webhook-address="+address)
}

func (s *site) coordinatorPod() *corev1.Pod {
	s.t.Helper()
	template := s.pod(func(pod *corev1.Pod) bool { return pod.Spec.Containers[0].Name == "coordinator" })
	// That pod may be on a node that another test deletes, and its token would go too.
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "coordinator"}, Spec: template.Spec}
	pod.Spec.TopologySpreadConstraints = nil
	pod.Spec.NodeName, pod.Spec.NodeSelector = "", map[string]string{siteLabel: "nowhere"}
	pod, err := s.Client.CoreV1().Pods(s.name).Create(s.t.Context(), pod, metav1.CreateOptions{})
	must(s.t, err)
	return pod
}

// startOurs runs a pod's first container until its probes pass. The test fails
// if the API server ever refuses it anything.
func (s *site) startOurs(pod *corev1.Pod, args ...string) *cluster.Sidecar {
	s.t.Helper()
	binary, err := cluster.Build(s.t.Context(), cluster.SidecarPackage)
	must(s.t, err)
	process, proxy := s.startContainer(binary, pod, args...)
	s.t.Cleanup(func() {
		for _, r := range proxy.Requests() {
			// A policy's denial of a write is a 422. So is an old server's answer to a streaming list, which client-go then does without.
			if r.Status == http.StatusForbidden || (r.Status == http.StatusUnprocessableEntity && r.Method != http.MethodGet) {
				s.t.Errorf("pod %s got %d for %s %s", pod.Name, r.Status, r.Method, r.Path)
			}
		}
		if s.t.Failed() {
			s.t.Logf("pod %s on node %q:\n%s", pod.Name, pod.Spec.NodeName, process.LogTail(25))
		}
	})
	paths := []string{"/readyz"}
	for _, probe := range []*corev1.Probe{pod.Spec.Containers[0].LivenessProbe, pod.Spec.Containers[0].ReadinessProbe} {
		if probe != nil && probe.HTTPGet != nil {
			paths = append(paths, probe.HTTPGet.Path)
		}
	}
	for _, path := range paths {
		eventually(s.t, func() error {
			_, err := process.Get(s.t.Context(), path)
			return err
		})
	}
	return process
}

// stateDir stands for a node's /var/lib/csi-node-provisioner.
func (s *site) stateDir(node string) string { return filepath.Join(s.Dir, "state", route(node)) }

// startContainer stands in for kubelet: binary gets the flags and environment of
// the pod's first container, and a token bound to the pod.
func (s *site) startContainer(binary string, pod *corev1.Pod, args ...string) (*cluster.Sidecar, *cluster.Proxy) {
	s.t.Helper()
	proxy, err := s.StartProxy(s.credentials(pod))
	must(s.t, err)
	address, err := s.FreeAddress()
	must(s.t, err)

	container := pod.Spec.Containers[0]
	command := cluster.Command{Path: binary, Args: slices.Concat(container.Args, args)}
	for _, mount := range container.VolumeMounts {
		if i := slices.Index(command.Args, "--state-dir="+mount.MountPath); i >= 0 {
			command.Args[i] = "--state-dir=" + s.stateDir(pod.Spec.NodeName)
		}
	}
	command.Args = append(command.Args, "--kubeconfig="+proxy.Kubeconfig, "--http-endpoint="+address)
	fields := map[string]string{"spec.nodeName": pod.Spec.NodeName, "metadata.name": pod.Name, "metadata.namespace": pod.Namespace}
	for _, variable := range container.Env {
		if variable.ValueFrom != nil {
			variable.Value = fields[variable.ValueFrom.FieldRef.FieldPath]
		}
		command.Env = append(command.Env, variable.Name+"="+variable.Value)
	}
	process, err := s.StartProcess(pod.Name, command)
	must(s.t, err)
	s.t.Cleanup(process.Kill)
	return &cluster.Sidecar{Process: process, Address: address}, proxy
}
