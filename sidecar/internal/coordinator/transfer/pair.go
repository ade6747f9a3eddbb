package transfer

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
)

// The roles of a pass's two pods.
const (
	send    = "send"
	receive = "receive"
)

// A pair is the two movers of one pass of one volume. Either may not exist yet.
type pair struct {
	*Movers
	job              Job
	volume           Volume
	stage            Stage
	pass             mover.Pass
	sender, receiver *corev1.Pod
}

func (m *Movers) pairFor(job Job, v Volume, stage Stage, pods map[string]*corev1.Pod) pair {
	pass := mover.Pass{
		Name: v.Name + job.attemptName(), Address: "$(POD_IP)", Path: volumePath, KeyDir: keyDir,
		Block: v.Block, Final: stage != Live, Bandwidth: m.Bandwidth, Room: v.Room,
	}
	return pair{Movers: m, job: job, volume: v, stage: stage, pass: pass, sender: pods[pass.Name+"-"+send], receiver: pods[pass.Name+"-"+receive]}
}

// advance takes the pair's next step, and adds how it stands to a report.
func (p pair) advance(ctx context.Context, report *Report) error {
	if failure := p.failure(); failure != "" {
		report.Failure = cmp.Or(report.Failure, failure)
		if excess := mover.LastProgress([]byte(lastWords(p.sender))).Excess; excess > 0 {
			report.Oversized = map[string]int64{p.volume.Name: excess}
		}
		return nil
	}
	if p.cannotMount() {
		report.Unmountable = p.volume.Name
	}
	waiting, err := p.step(ctx)
	report.Waiting = cmp.Or(report.Waiting, waiting)
	return err
}

func (p pair) step(ctx context.Context) (waiting string, err error) {
	const starting = "the movers to start"
	switch {
	case p.receiver == nil:
		return starting, client.Create(ctx, p.Pods, p.receiverPod())
	case in(p.receiver, corev1.PodSucceeded) && in(p.sender, corev1.PodSucceeded):
		return "", nil
	case !started(p.receiver) || p.receiver.Status.PodIP == "":
		return describe(p.receiver), nil
	case p.stage == StandBy:
		// A quota or a policy that would refuse the sender must do so before the workload is stopped.
		_, err := p.Pods.Create(ctx, p.senderPod(), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return "", err
	case p.sender == nil:
		return starting, client.Create(ctx, p.Pods, p.senderPod())
	case in(p.sender, corev1.PodSucceeded):
		return describe(p.receiver), nil
	case in(p.sender, corev1.PodRunning):
		return "the copy", nil
	}
	return describe(p.sender), nil
}

func (p pair) cannotMount() bool {
	mounting := p.sender != nil && stateOf(p.sender) == "ContainerCreating"
	return p.stage == Live && mounting && time.Since(p.sender.CreationTimestamp.Time) > p.job.MountTime
}

// failure says why the pass will not succeed, or returns "".
func (p pair) failure() string {
	lostReceiver := p.receiver == nil && p.sender != nil
	lostSender := p.sender == nil && in(p.receiver, corev1.PodSucceeded)
	if lostReceiver || lostSender {
		return "a mover pod was deleted"
	}
	return cmp.Or(failureOf(p.receiver), failureOf(p.sender))
}

// failureOf says why a mover, which may be nil, will not succeed, or returns "".
func failureOf(pod *corev1.Pod) string {
	switch {
	case pod == nil:
		return ""
	case pod.DeletionTimestamp != nil:
		return "a mover pod was deleted"
	case slices.Contains([]string{"ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}, stateOf(pod)):
		return fmt.Sprintf("node %s cannot get the mover's image (%s)", pod.Spec.NodeName, stateOf(pod))
	case pod.Status.Phase != corev1.PodFailed:
		return ""
	}
	var said []string
	for line := range strings.Lines(lastWords(pod)) {
		if !strings.HasSuffix(strings.TrimSpace(line), "}") { // That is progress.
			said = append(said, strings.Fields(line)...)
		}
	}
	return fmt.Sprintf("on node %s: %.400s", pod.Spec.NodeName, cmp.Or(strings.Join(said, " "), "the mover was killed"))
}

// lastWords returns what kubelet has kept of a failed mover, which may be nil.
func lastWords(pod *corev1.Pod) string {
	if pod == nil {
		return ""
	}
	words := pod.Status.Message
	for _, container := range pod.Status.ContainerStatuses {
		if container.State.Terminated != nil {
			words += "\n" + container.State.Terminated.Message
		}
	}
	return words
}

func in(pod *corev1.Pod, phase corev1.PodPhase) bool { return pod != nil && pod.Status.Phase == phase }

func started(pod *corev1.Pod) bool { return in(pod, corev1.PodRunning) || in(pod, corev1.PodSucceeded) }

func describe(pod *corev1.Pod) string {
	return fmt.Sprintf("pod %s/%s, which is %s", pod.Namespace, pod.Name, stateOf(pod))
}

// stateOf says what kubectl would show of a mover.
func stateOf(pod *corev1.Pod) string {
	for _, container := range pod.Status.ContainerStatuses {
		if container.State.Waiting != nil {
			return container.State.Waiting.Reason
		}
	}
	return string(cmp.Or(pod.Status.Phase, corev1.PodPending))
}
