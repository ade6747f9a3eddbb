//go:build nodes

package nodes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/dynamic"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

func (l *lab) must(t testing.TB, args ...string) string {
	t.Helper()
	out, err := l.kubectl(args...)
	check(t, err)
	return out
}

// startFollowingWriter returns the writer's ledger and its node. Its class has on-drain: move.
func (l *lab) startFollowingWriter(t testing.TB) (*ledger, string) {
	acked := l.applyWriter(t, "testdata/writer.yaml", "movable", "following")
	acked.awaitWrite(t)
	return acked, l.awaitRunning(t, "writer-0").Spec.NodeName
}

// awaitHeld waits until a node's blocker runs, and the webhook answers.
func (l *lab) awaitHeld(t testing.TB, node string) {
	t.Helper()
	l.must(t, "--namespace", releaseNamespace, "rollout", "status", "deployment/"+releaseName+"-coordinator")
	l.must(t, "--namespace", releaseNamespace, "rollout", "status", "daemonset/"+releaseName+"-sidecar")
	l.must(t, "cordon", node)
	eventually(t, "the webhook keeps the writer", func() error {
		err := l.Client.CoreV1().RESTClient().Post().Namespace(metav1.NamespaceDefault).Resource("pods").Name("writer-0").SubResource("eviction").
			Param("dryRun", metav1.DryRunAll).MaxRetries(0).SetHeader("Content-Type", "application/json").
			Body([]byte(`{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "writer-0"}}`)).Do(t.Context()).Error()
		blockers := l.must(t, "--namespace", releaseNamespace, "get", "pods", "--selector=status.csi-node-provisioner.io/idle=blocker",
			"--field-selector=status.phase=Running,spec.nodeName="+node, "--output=name")
		if err == nil || !strings.Contains(err.Error(), "is held for") || blockers == "" {
			return fmt.Errorf("the eviction gave %w, and the blockers are %q", err, blockers)
		}
		return nil
	})
	l.must(t, "uncordon", node)
}

func (l *lab) drainCommand(ctx context.Context, t testing.TB, node string, flags ...string) *exec.Cmd {
	kubectl, err := cluster.KubernetesBinary(ctx, "kubectl")
	check(t, err)
	cmd := exec.CommandContext(ctx, kubectl, append([]string{"drain", node, "--ignore-daemonsets", "--timeout", slowPatience.String()}, flags...)...)
	cmd.Env = []string{"KUBECONFIG=" + l.Kubeconfig, "HOME=" + l.Dir}
	return cmd
}

func TestEveryNodeIsReplacedInTurn(t *testing.T) {
	l := startLab(t)
	acked, node := l.startFollowingWriter(t)
	for range nodeNames {
		l.awaitHeld(t, node)
		acked.startTiming()
		_, err := output(l.drainCommand(t.Context(), t, node))
		check(t, err)
		l.machines[node].powerOff(t)
		l.wantAllWrites(t, acked, otherThan(node), "cat", "/data/log")
		_, gap := acked.read()
		t.Logf("The drain of %s kept the writer down for %s.", node, gap)

		l.must(t, "delete", "node", node)
		l.machines[node] = boot(t, node, slices.Index(nodeNames, node)+1, l.kubeletConfig(node))
		l.awaitReady(t, l.machines[node])
		l.awaitOffer(t, node, offer{label: true, capacity: true, registered: true})
		node = otherThan(node)
	}

	l.helm(t, "uninstall", releaseName, "--namespace", releaseNamespace)
	eventually(t, "the blockers and the Nodes' annotations are gone", func() error {
		left := l.must(t, "--namespace", releaseNamespace, "get", "pods,poddisruptionbudgets", "--selector=status.csi-node-provisioner.io/idle", "--output=name")
		if notes := l.must(t, "get", "nodes", "--output=jsonpath={..annotations}"); left != "" || strings.Contains(notes, "do-not-disrupt") {
			return errors.New(left + notes)
		}
		return nil
	})
}

func TestDrainThatIsGivenUpLeavesTheWriterAlone(t *testing.T) {
	l := startLab(t)
	acked, node := l.startFollowingWriter(t)
	l.must(t, "create", "poddisruptionbudget", "hold", "--selector=app=writer", "--max-unavailable=0")
	l.awaitHeld(t, node)
	pod := l.awaitRunning(t, "writer-0").UID

	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	drain := l.drainCommand(ctx, t, node)
	check(t, drain.Start())
	l.awaitEvent(t, writerClaim, "MoveWaiting")
	giveUp()
	_ = drain.Wait() // It has been killed.
	l.must(t, "uncordon", node)
	l.awaitEvent(t, writerClaim, "MoveCanceled")
	l.wantAllWrites(t, acked, node, "cat", "/data/log")
	if l.awaitRunning(t, "writer-0").UID != pod {
		t.Error("The writer was restarted")
	}
}

func TestDrainSurvivesAKillOfEachPartInEachPhase(t *testing.T) {
	l := startLab(t)
	acked, node := l.startFollowingWriter(t)
	for _, part := range []string{"app.kubernetes.io/component=coordinator", "app.kubernetes.io/component=sidecar", "status.csi-node-provisioner.io/moved-by"} {
		l.awaitHeld(t, node)
		left := l.machines[node].path(l.dataDir(t, writerClaim))
		stop := l.inEachPhase(t, func() {
			_ = l.Client.CoreV1().Pods(releaseNamespace).DeleteCollection(t.Context(), *metav1.NewDeleteOptions(0), metav1.ListOptions{LabelSelector: part})
		})
		_, err := output(l.drainCommand(t.Context(), t, node))
		_, stillThere := os.Stat(left)
		t.Logf("Pods with %s were killed in %v.", part, stop())
		check(t, err)
		if stillThere == nil {
			t.Errorf("The drain returned while %s had the volume", node)
		}
		l.wantAllWrites(t, acked, otherThan(node), "cat", "/data/log")
		l.must(t, "uncordon", node)
		node = otherThan(node)
	}
}

// inEachPhase calls strike the first time that a move is in each phase, until stop is called. That returns the phases.
func (l *lab) inEachPhase(t testing.TB, strike func()) (stop func() []string) {
	moves := dynamic.NewForConfigOrDie(l.Config).Resource(v1alpha1.Resource).Namespace(releaseNamespace)
	changes, err := moves.Watch(t.Context(), metav1.ListOptions{})
	check(t, err)
	struck := sets.New[string]()
	var watching sync.WaitGroup
	watching.Go(func() {
		for change := range changes.ResultChan() {
			move, isMove := change.Object.(*unstructured.Unstructured)
			if !isMove {
				continue
			}
			phase, _, _ := unstructured.NestedString(move.Object, "status", "phase")
			if v1alpha1.Phase(phase).UnderWay() && !struck.Has(phase) {
				struck.Insert(phase)
				strike()
			}
		}
	})
	return func() []string {
		changes.Stop()
		watching.Wait()
		return sets.List(struck)
	}
}
