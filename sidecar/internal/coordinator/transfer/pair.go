package transfer

import (
	"cmp"
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// The roles of a volume's two movers.
const (
	send    = "send"
	receive = "receive"
)

// A pair is the two movers of one volume. They last for the whole of an attempt, so that no pod starts while the workload is down.
type pair struct {
	*Movers
	job              Job
	volume           Volume
	stage            Stage
	config           mover.Config
	sender, receiver end
}

func (m *Movers) pairFor(job Job, v Volume, stage Stage) pair {
	config := mover.Config{
		Name: v.Name + job.attemptName(), Address: "$(POD_IP)", Path: volumePath, ControlDir: controlDir,
		Block: v.Block, Size: v.Size, Room: v.Room, Bandwidth: m.Bandwidth, ReadAll: v.ReadAll,
	}
	return pair{Movers: m, job: job, volume: v, stage: stage, config: config}
}

// advance takes the pair's next step, and adds how it stands to a report.
func (p pair) advance(ctx context.Context, pods map[string]*corev1.Pod, report *Report) error {
	p.sender = p.observe(ctx, pods[p.config.Name+"-"+send])
	p.receiver = p.observe(ctx, pods[p.config.Name+"-"+receive])
	if excess := p.sender.Excess; excess > 0 {
		report.Oversized = map[string]int64{p.volume.Name: excess}
	}
	if failure := p.failure(); failure != "" {
		report.Failure = cmp.Or(report.Failure, failure)
		return nil
	}
	if p.cannotMount() {
		report.Unmountable = p.volume.Name
	}
	if p.sender.State == mover.Ready {
		report.CaughtUp = append(report.CaughtUp, p.volume.Name)
	}
	report.Progress.add(p.sender.Status)
	report.Progress.Work += p.receiver.Work
	waiting, err := p.step(ctx)
	report.Waiting = cmp.Or(report.Waiting, waiting)
	return err
}

const starting = "the movers to start"

func (p pair) step(ctx context.Context) (waiting string, err error) {
	live := p.stage == Live && p.volume.Live
	switch {
	case p.receiver.pod == nil:
		return starting, client.Create(ctx, p.Pods, p.receiverPod())
	case !p.receiver.started() || (p.sender.pod == nil && p.receiver.pod.Status.PodIP == ""):
		return p.receiver.String(), nil
	case p.sender.pod == nil && (live || p.stage == Last):
		return starting, client.Create(ctx, p.Pods, p.senderPod())
	case p.stage == Last:
		return p.finish(ctx)
	case p.receiver.State != mover.Ready:
		return p.receiver.String(), nil
	case p.sender.pod == nil:
		// A quota or a policy that would refuse the sender must do so before the workload is stopped.
		_, err := p.Pods.Create(ctx, p.senderPod(), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return "", err
	case live && p.sender.State != mover.Ready:
		return p.sender.String(), nil
	}
	// And so must one that would refuse the order.
	return "", p.order(ctx, metav1.DryRunAll)
}

func (p pair) finish(ctx context.Context) (waiting string, err error) {
	if p.sender.pod.Annotations[names.MoverOrder] != mover.LastPass {
		return "the last pass to start", p.order(ctx)
	}
	for _, e := range []end{p.sender, p.receiver} {
		// Kubelet names a device's staging path by PV, so it must be rid of the mover before the workload comes with another.
		holdsDevice := p.volume.Block && !e.in(corev1.PodSucceeded)
		if e.State != mover.Done || holdsDevice {
			return e.String(), nil
		}
	}
	return "", nil
}

// order has the sender make the last pass. Kubelet hands it the annotation as a file.
func (p pair) order(ctx context.Context, dryRun ...string) error {
	patch := client.Patch(client.Fields{"metadata": client.Fields{"annotations": client.Fields{names.MoverOrder: mover.LastPass}}})
	if _, err := p.Pods.Patch(ctx, p.sender.pod.Name, types.MergePatchType, patch, metav1.PatchOptions{DryRun: dryRun}); err != nil {
		return fmt.Errorf("order the last pass: %w", err)
	}
	return nil
}

func (p pair) cannotMount() bool {
	mounting := p.sender.pod != nil && p.sender.podState() == "ContainerCreating"
	return p.stage != Last && mounting && time.Since(p.sender.pod.CreationTimestamp.Time) > p.job.MountTime
}

// failure says why the attempt will not succeed, or returns "".
func (p pair) failure() string {
	lostReceiver := p.receiver.pod == nil && p.sender.pod != nil
	lostSender := p.sender.pod == nil && (p.receiver.State == mover.Done || p.receiver.Cut)
	ordered := p.sender.pod != nil && p.sender.pod.Annotations[names.MoverOrder] != ""
	switch {
	case lostReceiver || lostSender:
		return "a mover pod was deleted"
	case ordered && p.stage != Last:
		return "the sender was ordered to finish while the workload may write"
	case p.receiver.Cut:
		return cmp.Or(p.sender.failure(), p.receiver.failure())
	}
	return cmp.Or(p.receiver.failure(), p.sender.failure())
}
