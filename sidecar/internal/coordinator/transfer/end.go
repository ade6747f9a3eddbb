package transfer

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
)

// An end is one mover, as its pod and its log show it.
type end struct {
	// pod is nil if it does not exist.
	pod *corev1.Pod
	mover.Status
	// unheard says why the log could not be read.
	unheard error
}

// observe reads a mover's log, as movers have no access to the API. pod may be nil.
func (m *Movers) observe(ctx context.Context, pod *corev1.Pod) end {
	e := end{pod: pod}
	switch {
	case e.in(corev1.PodSucceeded):
		e.State = mover.Done
	case e.in(corev1.PodFailed):
		e.Status = mover.LastStatus([]byte(e.lastWords()))
	case e.in(corev1.PodRunning):
		var log []byte
		log, e.unheard = m.Log(ctx, pod.Name)
		e.Status = mover.LastStatus(log)
	}
	return e
}

// LogOf returns the Log function for a namespace's pods.
func LogOf(pods typedcorev1.PodInterface) func(context.Context, string) ([]byte, error) {
	return func(ctx context.Context, pod string) ([]byte, error) {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		return pods.GetLogs(pod, &corev1.PodLogOptions{TailLines: new(int64(5)), LimitBytes: new(int64(16 << 10))}).DoRaw(ctx)
	}
}

func (e end) in(phase corev1.PodPhase) bool { return e.pod != nil && e.pod.Status.Phase == phase }

func (e end) started() bool { return e.in(corev1.PodRunning) || e.in(corev1.PodSucceeded) }

// String says what there is to wait for.
func (e end) String() string {
	name := e.pod.Namespace + "/" + e.pod.Name
	switch {
	case e.unheard != nil:
		return fmt.Sprintf("the log of pod %s, which cannot be read: %v", name, e.unheard)
	case e.in(corev1.PodRunning):
		return "the copy"
	}
	return fmt.Sprintf("pod %s, which is %s", name, e.podState())
}

// podState says what kubectl would show.
func (e end) podState() string {
	for _, container := range e.pod.Status.ContainerStatuses {
		if container.State.Waiting != nil {
			return container.State.Waiting.Reason
		}
	}
	return string(cmp.Or(e.pod.Status.Phase, corev1.PodPending))
}

// failure says why the mover will not succeed, or returns "".
func (e end) failure() string {
	if e.pod == nil {
		return ""
	}
	node := e.pod.Spec.NodeName
	switch {
	case e.pod.DeletionTimestamp != nil:
		return "a mover pod was deleted"
	case slices.Contains([]string{"ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}, e.podState()):
		return fmt.Sprintf("node %s cannot get the mover's image (%s)", node, e.podState())
	case !seesAllAttributes(e.pod):
		return "admission has taken the capability " + string(attributesCapability) + " from a mover, which would drop trusted.* attributes without it"
	case e.State == mover.Failed:
		return fmt.Sprintf("on node %s: %.400s", node, e.Failure)
	case !e.in(corev1.PodFailed):
		return ""
	}
	var said []string
	for line := range strings.Lines(e.lastWords()) {
		if !strings.HasSuffix(strings.TrimSpace(line), "}") { // That is a status.
			said = append(said, strings.Fields(line)...)
		}
	}
	return fmt.Sprintf("on node %s: %.400s", node, cmp.Or(strings.Join(said, " "), "the mover was killed"))
}

// lastWords returns what kubelet has kept of a mover that has failed.
func (e end) lastWords() string {
	words := e.pod.Status.Message
	for _, container := range e.pod.Status.ContainerStatuses {
		if ended := container.State.Terminated; ended != nil {
			words += "\n" + ended.Message
			if ended.Reason == "OOMKilled" {
				words += "\nit ran out of memory"
			}
		}
	}
	return words
}
