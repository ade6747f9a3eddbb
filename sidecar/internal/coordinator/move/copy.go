package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// copyBulk makes the first pass, while the workload runs.
func (r *run) copyBulk(ctx context.Context) (model.MovePhase, error) {
	live := slices.DeleteFunc(slices.Clone(r.parts), func(p part) bool { return p.OnePass })
	if err := r.copy(ctx, live, bulk); err != nil {
		return "", err
	}
	r.Attempt++
	return model.MoveEvicting, nil
}

// copyRest makes the last pass, and gets all ready for the commit.
func (r *run) copyRest(ctx context.Context) (model.MovePhase, error) {
	for _, p := range r.parts {
		if p.Original != nil && !r.fenced(p.pv) {
			return "", undo(model.MoveFailed, "PV %s was given back to its claim during the last pass", p.pv.Name)
		}
	}
	if err := cmp.Or(r.copy(ctx, r.parts, last), r.clearSources(ctx), r.checkNodes(r.To)); err != nil {
		return "", err
	}
	for _, p := range r.parts {
		if err := r.protect(ctx, p); err != nil {
			return "", err
		}
	}
	r.Outcome = model.MoveDone
	return model.MoveSwitching, nil
}

// protect retains the target, which is about to be the only current copy, and works out the claim's new PV.
func (r *run) protect(ctx context.Context, p part) error {
	target, err := get(ctx, r.pvs, p.Target)
	if target == nil || target.Status.Phase != corev1.VolumeBound || target.DeletionTimestamp != nil {
		return cmp.Or(err, undo(model.MoveFailed, "the new volume's PV %s, or its claim, was deleted", p.Target))
	}
	if model.VolumeOf(target).Deletable {
		target.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
		if err := r.update(ctx, target); err != nil {
			return err
		}
	}
	policy := corev1.PersistentVolumeReclaimDelete
	if p.Original != nil {
		policy = fenceOf(p.pv).Policy
	} else if p.Retain {
		policy = corev1.PersistentVolumeReclaimRetain
	}
	p.Next = r.nextPV(p, target, policy)
	return nil
}

// A stage is how far copy is to take a pass.
type stage int

const (
	bulk stage = iota
	// standBy starts only the receivers of the last pass, before the workload is stopped.
	standBy
	last
)

// A passFailure has the pass made again, with new pods.
type passFailure string

func (f passFailure) Error() string { return string(f) }

// copy runs the present attempt's pods, and returns nil once they have reached the stage.
func (r *run) copy(ctx context.Context, parts []part, s stage) error {
	pods, err := r.currentMovers(ctx)
	if err == nil {
		err = each(parts, func(p part) error { return r.copyPart(ctx, p, s, pods) })
	}
	failure, failed := errors.AsType[passFailure](err)
	if !failed {
		return err
	}
	if r.Attempt, r.Failures = r.Attempt+1, r.Failures+1; r.Failures >= maxFailures {
		return undo(model.MoveFailed, "the copy failed %d times: %s", maxFailures, failure)
	}
	return cmp.Or(r.save(ctx), blockedOn("another attempt, as the copy failed: %s", failure))
}

// currentMovers returns the present attempt's pods by name, once those of earlier ones have gone.
func (r *run) currentMovers(ctx context.Context) (map[string]*corev1.Pod, error) {
	pods, err := r.Movers(ctx, r.Name())
	current := map[string]*corev1.Pod{}
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool {
		current[pod.Name] = pod
		return strings.Contains(pod.Name, r.attemptName()+"-")
	})
	return current, cmp.Or(err, r.removePods(ctx, pods))
}

func (r *run) attemptName() string { return fmt.Sprint("-pass", r.Attempt) }

func (r *run) copyPart(ctx context.Context, p part, s stage, pods map[string]*corev1.Pod) error {
	pass := mover.Pass{
		Name: p.name + r.attemptName(), Address: "$(POD_IP)", Path: volumePath, KeyDir: keyDir, Block: p.Block, Final: s != bulk, Bandwidth: r.Bandwidth,
	}
	receiver, sender := pods[pass.Name+"-"+receive], pods[pass.Name+"-"+send]
	if err := cmp.Or(failureOf(receiver), failureOf(sender)); err != nil {
		return err
	}
	switch {
	case (receiver == nil && sender != nil) || (sender == nil && in(receiver, corev1.PodSucceeded)):
		return passFailure("a mover pod was deleted")
	case receiver == nil:
		return cmp.Or(create(ctx, r.pods, r.moverPod(receive, r.To, p.targetName(), pass)), waitFor("the movers to start"))
	case in(receiver, corev1.PodSucceeded) && in(sender, corev1.PodSucceeded):
		return nil
	case !in(receiver, corev1.PodSucceeded) && (!in(receiver, corev1.PodRunning) || receiver.Status.PodIP == ""):
		return r.awaitPod(receiver)
	case s == standBy:
		return nil
	case sender == nil:
		pass.Address = receiver.Status.PodIP
		return cmp.Or(create(ctx, r.pods, r.moverPod(send, p.From, p.sourceName(), pass)), waitFor("the movers to start"))
	case in(sender, corev1.PodSucceeded):
		return r.awaitPod(receiver)
	case in(sender, corev1.PodRunning):
		r.senders = append(r.senders, sender)
		return waitFor("the copy")
	case s == bulk && stateOf(sender) == "ContainerCreating" && r.timers.Left(timer{r.Name(), "mount " + sender.Name}, outageGraces*r.Grace) <= 0:
		// The driver does not mount the volume beside its workload, so it all waits for the last pass.
		p.OnePass = true
		r.Attempt++
		return cmp.Or(r.save(ctx), waitFor("the movers to start again without claim %s, which cannot be mounted twice", p.Claim.Name))
	}
	return r.awaitPod(sender)
}

// awaitPod gives a mover some time to get on to its next phase.
func (r *run) awaitPod(pod *corev1.Pod) error {
	if r.timers.Left(timer{r.Name(), pod.Name + string(pod.Status.Phase)}, startGraces*r.Grace) <= 0 {
		return passFailure(fmt.Sprintf("pod %s/%s is still %s; see its events", r.Namespace, pod.Name, stateOf(pod)))
	}
	return waitFor("pod %s/%s, which is %s", r.Namespace, pod.Name, stateOf(pod))
}

func in(pod *corev1.Pod, phase corev1.PodPhase) bool { return pod != nil && pod.Status.Phase == phase }

// stateOf says what kubectl would show of a mover.
func stateOf(pod *corev1.Pod) string {
	for _, container := range pod.Status.ContainerStatuses {
		if container.State.Waiting != nil {
			return container.State.Waiting.Reason
		}
	}
	return string(cmp.Or(pod.Status.Phase, corev1.PodPending))
}

// failureOf returns a passFailure if a mover, which may be nil, will not succeed.
func failureOf(pod *corev1.Pod) error {
	switch {
	case pod == nil:
		return nil
	case pod.DeletionTimestamp != nil:
		return passFailure("a mover pod was deleted")
	case slices.Contains([]string{"ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}, stateOf(pod)):
		return passFailure(fmt.Sprintf("node %s cannot get the mover's image (%s)", pod.Spec.NodeName, stateOf(pod)))
	case pod.Status.Phase != corev1.PodFailed:
		return nil
	}
	said := strings.Fields(pod.Status.Message)
	for _, container := range pod.Status.ContainerStatuses {
		for line := range strings.Lines(ptr.Deref(container.State.Terminated, corev1.ContainerStateTerminated{}).Message) {
			if !strings.HasPrefix(line, "{") { // That is progress.
				said = append(said, strings.Fields(line)...)
			}
		}
	}
	return passFailure(fmt.Sprintf("on node %s: %.400s", pod.Spec.NodeName, cmp.Or(strings.Join(said, " "), "the mover was killed")))
}

// removePods returns nil if there are no pods. Those on a node that is gone or silent would never be confirmed as stopped.
func (r *run) removePods(ctx context.Context, pods []*corev1.Pod) (err error) {
	for _, pod := range pods {
		var options metav1.DeleteOptions
		if state, _ := r.Node(pod.Spec.NodeName); r.Phase == model.MoveReverting && (state == placement.NoNode || state == placement.Silent) {
			options.GracePeriodSeconds = new(int64(0))
		}
		if pod.DeletionTimestamp == nil || options.GracePeriodSeconds != nil {
			if err := client.Failure(r.pods.Delete(ctx, pod.Name, options), "delete pod "+pod.Name); err != nil {
				return err
			}
		}
		err = waitFor("pod %s/%s to stop", r.Namespace, pod.Name)
	}
	return err
}

// dismiss removes the movers, and first what they need to start: a create that is still on its way then does no harm.
func (r *run) dismiss(ctx context.Context) error {
	err := remove(ctx, r.secrets, r.Name())
	for _, p := range r.parts {
		err = cmp.Or(err, remove(ctx, r.staging, p.targetName()), remove(ctx, r.staging, p.sourceName()))
	}
	if err != nil {
		return err
	}
	pods, err := r.Movers(ctx, r.Name())
	return cmp.Or(err, r.removePods(ctx, pods))
}
