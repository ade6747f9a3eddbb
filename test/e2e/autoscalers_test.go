package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A pool is a world whose nodes a real autoscaler adds and removes, through its kwok provider.
type pool struct {
	*moveWorld
	nodes []*node
}

func needed(t *testing.T, variable string) string {
	if os.Getenv(variable) == "" {
		t.Skip(variable + " is not set")
	}
	return os.Getenv(variable)
}

func newPool(t *testing.T) *pool {
	p := &pool{moveWorld: withMoves(privateWorld(t))}
	p.withWebhook("--rescue-grace=10s")
	p.class(movable, followsDrain, allowing(p.readyLabel()))
	return p
}

func (p *pool) startAutoscaler(program string, env []string, args ...string) {
	p.logs["autoscaler"] = must(p.control.StartProcess("autoscaler", cluster.Command{
		Path: program, Args: args, Env: append(env, "KUBECONFIG="+p.control.Kubeconfig),
	}))(p.world)
}

// awaitNewNode boots the next node that the autoscaler adds.
func (p *pool) awaitNewNode() *node {
	p.Helper()
	var name string
	p.slowEventually("the autoscaler to add a node", func() bool {
		for _, object := range must(p.api.CoreV1().Nodes().List(p.ctx, metav1.ListOptions{}))(p.world).Items {
			if !slices.ContainsFunc(p.nodes, func(n *node) bool { return n.name == object.Name }) {
				name = object.Name
			}
		}
		return name != ""
	})
	n := p.driverOn(string(rune('a'+len(p.nodes))), "10Gi")
	n.name = name
	p.check(p.control.BootNode(p.ctx, name))
	n.start()
	p.startKubelet(n)
	p.nodes = append(p.nodes, n)
	return n
}

// slowEventually allows for an autoscaler's own timers.
func (p *pool) slowEventually(what string, holds func() bool) {
	p.Helper()
	if !p.poll(4*patience, holds) {
		p.Fatal("gave up waiting for " + what)
	}
}

func (p *pool) exists(n *node) bool {
	_, err := p.api.CoreV1().Nodes().Get(p.ctx, n.name, metav1.GetOptions{})
	return !apierrors.IsNotFound(err)
}

func (p *pool) awaitRemoved(n *node) {
	p.Helper()
	p.slowEventually("the autoscaler to remove "+n.name, func() bool { return !p.exists(n) })
	n.switchOff()
}

// keepsDataAndLetsEmptyNodesGo returns a node that has a database, after it has outlasted an empty one without any pod.
func (p *pool) keepsDataAndLetsEmptyNodesGo() *node {
	p.claim("data", "1Gi")
	database := p.podSpec("data", cpus("3"))
	database.TerminationGracePeriodSeconds = nil
	p.statefulSet("db", 1, database)
	home := p.awaitNewNode()
	p.awaitWriting("data", home)
	p.awaitHeld(home)

	p.statefulSet("batch", 1, p.podSpec("", cpus("3")))
	empty := p.awaitNewNode()
	p.awaitPodOn("batch-0", empty)
	p.statefulSet("db", 0, database)
	p.eventually("the database to stop", func() bool { return p.nodeOfPod("db-0") == "" })
	p.statefulSet("batch", 0, p.podSpec("", cpus("3")))
	p.awaitRemoved(empty)
	equal(p.world, "the taints of the node with data", home.object().Spec.Taints, []corev1.Taint(nil))

	p.statefulSet("db", 1, database)
	p.awaitWriting("data", home)
	return home
}

// This needs Karpenter's kwok build in KARPENTER, and the directory of its CRDs in KARPENTER_CRDS.
func TestRealKarpenter(t *testing.T) {
	program, crds := needed(t, "KARPENTER"), needed(t, "KARPENTER_CRDS")
	p := newPool(t)
	for _, args := range [][]string{{"apply", "--server-side", "-f", crds}, {"wait", "crd", "--all", "--for=condition=Established"}} {
		if out, err := p.kubectl(args...); err != nil {
			t.Fatal(err, out)
		}
	}
	p.apply(`---
{apiVersion: karpenter.kwok.sh/v1alpha1, kind: KWOKNodeClass, metadata: {name: default}}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: default}
spec:
  disruption: {consolidateAfter: 5s, budgets: [{nodes: "100%%"}]}
  template:
    metadata:
      labels: {world: WORLD, ready.csi-node-provisioner.io/DRIVER: "true"}
    spec:
      expireAfter: 3m
      startupTaints: [{key: not-ready.csi-node-provisioner.io/DRIVER, effect: NoSchedule}]
      requirements:
        - {key: karpenter.kwok.sh/instance-cpu, operator: In, values: ["4"]}
        - {key: kubernetes.io/os, operator: In, values: [linux]}
      nodeClassRef: {group: karpenter.kwok.sh, kind: KWOKNodeClass, name: default}
`)
	port := func() string { return strings.Split(must(p.control.FreeAddress())(p.world), ":")[1] }
	p.startAutoscaler(program, []string{"SYSTEM_NAMESPACE=" + p.name},
		"--disable-leader-election", "--batch-idle-duration=500ms", "--metrics-port="+port(), "--health-probe-port="+port())
	old := p.keepsDataAndLetsEmptyNodesGo()
	pod := p.podUID("db-0")

	// The node expires, and no other has room for the database, which runs on until one does.
	p.slowEventually("the node to expire", func() bool { return old.object().DeletionTimestamp != nil })
	p.awaitEvent(old.name, "DrainHeld", p.name+"/data")
	equal(p.world, "the database's pod", p.podUID("db-0"), pod)
	fresh := p.awaitNewNode()
	p.awaitRemoved(old)
	equal(p.world, "the volumes that went with the node", len(old.driver.Volumes()), 0)
	p.awaitWriting("data", fresh)
}

// This needs Cluster Autoscaler, with its kwok provider, in CLUSTER_AUTOSCALER.
func TestRealClusterAutoscaler(t *testing.T) {
	program := needed(t, "CLUSTER_AUTOSCALER")
	p := newPool(t)
	p.apply(`---
apiVersion: v1
kind: ConfigMap
metadata: {name: kwok-provider-config, namespace: WORLD}
data:
  config: "{apiVersion: v1alpha1, readNodesFrom: configmap, nodegroups: {fromNodeLabelKey: world}, nodes: {skipTaint: true}, configmap: {name: templates}}"
---
apiVersion: v1
kind: ConfigMap
metadata: {name: templates, namespace: WORLD}
data:
  templates: |
    apiVersion: v1
    kind: List
    items:
      - apiVersion: v1
        kind: Node
        metadata:
          name: template
          annotations: {cluster-autoscaler.kwok.nodegroup/max-count: "5"}
          labels: {world: WORLD, ready.csi-node-provisioner.io/DRIVER: "true"}
        spec:
          taints: [{key: startup-taint.cluster-autoscaler.kubernetes.io/DRIVER, effect: NoSchedule}]
        status:
          allocatable: {cpu: "4", memory: 8Gi, pods: "100"}
          capacity: {cpu: "4", memory: 8Gi, pods: "100"}
`)
	p.startAutoscaler(program, []string{"KWOK_PROVIDER_MODE=local", "POD_NAMESPACE=" + p.name},
		"--cloud-provider=kwok", "--kubeconfig="+p.control.Kubeconfig, "--namespace="+p.name, "--leader-elect=false",
		"--address="+must(p.control.FreeAddress())(p.world), "--scan-interval=1s", "--scale-down-unneeded-time=5s", "--scale-down-delay-after-add=5s",
		"--unremovable-node-recheck-timeout=2s", "--node-delete-delay-after-taint=1s", "--v=2")
	old := p.keepsDataAndLetsEmptyNodesGo()

	// An admin drains the only node. The autoscaler adds one for the move, and removes the old once it is empty.
	p.awaitWebhook(old, "db-0")
	d := p.startDrain(old, func() {})
	fresh := p.awaitNewNode()
	d.await()
	p.awaitRemoved(old)
	equal(p.world, "the volumes that went with the node", len(old.driver.Volumes()), 0)
	p.awaitWriting("data", fresh)
}
