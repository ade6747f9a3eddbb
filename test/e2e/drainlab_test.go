package e2e

import (
	"context"
	"os/exec"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const (
	idleLabel = "status." + ours + "idle"
	draining  = "status." + ours + "draining"
)

var (
	blockerArgs  = []string{"--blocker-image=blocker"}
	managed      = labelled("eks.amazonaws.com/nodegroup", "pool")
	followsDrain = classNote("on-drain", " Move")
)

// withWebhook starts the coordinator again, with the eviction webhook for the world's namespace.
func (w *moveWorld) withWebhook(args ...string) {
	address := must(w.control.FreeAddress())(w.world)
	w.apply(`---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: WORLD}
webhooks:
  - name: evictions.example.com
    admissionReviewVersions: [v1]
    clientConfig: {url: "https://%s"}
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: WORLD}}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}]
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
`, address)
	args = slices.Concat(moverArgs, blockerArgs, args, []string{"--webhook-configuration=" + w.name, "--webhook-address=" + address})
	w.check(w.leader.Stop(w.ctx))
	w.leader, w.proxy = w.startCoordinator(args...)
}

// awaitWebhook waits until the webhook knows a pod, which it shows only on a node that is cordoned.
func (w *moveWorld) awaitWebhook(n *node, pod string) {
	n.cordon(true)
	w.eventually("the webhook to keep "+pod, func() bool { return strings.Contains(w.evict(pod, true), "is held for") })
	n.cordon(false)
}

// evict returns the refusal, or "".
func (w *world) evict(pod string, dryRun bool) string {
	request := w.api.CoreV1().RESTClient().Post().Namespace(w.name).Resource("pods").Name(pod).SubResource("eviction").MaxRetries(0)
	if dryRun {
		request.Param("dryRun", metav1.DryRunAll)
	}
	body := `{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "` + pod + `"}}`
	if err := request.SetHeader("Content-Type", "application/json").Body([]byte(body)).Do(w.ctx).Error(); err != nil {
		return err.Error()
	}
	return ""
}

func (n *node) cordon(on bool) { n.edit(func(object *corev1.Node) { object.Spec.Unschedulable = on }) }

func (w *world) idlePods(role string) []corev1.Pod {
	return must(w.api.CoreV1().Pods(w.name).List(w.ctx, metav1.ListOptions{LabelSelector: idleLabel + "=" + role}))(w).Items
}

// awaitHeld waits until these nodes, and no others, have a running blocker and a budget.
func (w *world) awaitHeld(nodes ...*node) {
	w.Helper()
	want := []string{}
	for _, n := range nodes {
		want = append(want, n.name)
	}
	slices.Sort(want)
	awaitEqual(w, "the nodes with a blocker", func() []string {
		held := []string{}
		for _, pod := range w.idlePods("blocker") {
			if pod.Status.Phase == corev1.PodRunning {
				held = append(held, pod.Spec.NodeName)
			}
		}
		return slices.Sorted(slices.Values(held))
	}, want)
	awaitEqual(w, "the blockers' budgets", func() int {
		return len(must(w.api.PolicyV1().PodDisruptionBudgets(w.name).List(w.ctx, metav1.ListOptions{LabelSelector: idleLabel}))(w).Items)
	}, len(nodes))
}

// A drain is a plain kubectl drain.
type drain struct {
	w      *world
	giveUp context.CancelFunc
	ended  chan struct{}
	output []byte
	err    error
}

// startDrain calls onReturn the moment that the command has succeeded.
func (w *world) startDrain(n *node, onReturn func()) *drain {
	ctx, giveUp := context.WithCancel(w.ctx)
	d := &drain{w: w, giveUp: giveUp, ended: make(chan struct{})}
	command := exec.CommandContext(ctx, must(cluster.KubernetesBinary(w.ctx, "kubectl"))(w),
		"drain", n.name, "--ignore-daemonsets", "--kubeconfig", w.control.Kubeconfig, "--cache-dir", w.control.Dir+"/kubectl")
	go func() {
		defer close(d.ended)
		if d.output, d.err = command.CombinedOutput(); d.err == nil {
			onReturn()
		}
	}()
	w.Cleanup(func() { giveUp(); <-d.ended })
	return d
}

func (d *drain) hasEnded() bool {
	select {
	case <-d.ended:
		return true
	default:
		return false
	}
}

func (d *drain) await() string {
	d.w.Helper()
	if !d.w.poll(2*patience, d.hasEnded) {
		d.giveUp()
		<-d.ended
	}
	if d.err != nil {
		d.w.Fatalf("kubectl drain: %v\n%s", d.err, d.output)
	}
	return string(d.output)
}

// switchOff stops all that runs on a node, and tells nobody.
func (n *node) switchOff() {
	n.sidecar.Kill()
	n.kubelet.Stop()
	n.driver.Stop()
}
