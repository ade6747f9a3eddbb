package diagnose

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// watchTroubles keeps the gauges that the alerts go by, from the same findings as the exit codes of the commands.
func (w *Diagnoser) watchTroubles(ctx context.Context) {
	cluster := &diagnosis.Cluster{View: w.View, Grace: w.Grace, Led: true, Running: &state.RunningPods{}}
	for loop.Pause(ctx, min(w.Grace/3, loop.ResyncPeriod)) {
		w.countPods(ctx, cluster)
		w.countClaims(cluster)
	}
}

func (w *Diagnoser) countPods(ctx context.Context, cluster *diagnosis.Cluster) {
	down := 0
	pods := cluster.LongPending(time.Now())
	warnings := w.warningsBeside(ctx, pods)
	for _, pod := range pods {
		c := cluster.PodCaseOf(pod, time.Now())
		c.Warnings = diagnosis.WarningsOn(pod.UID, warnings[pod.Namespace])
		f := c.Finding()
		if !f.Down || !f.Stuck() {
			continue
		}
		down++
		subject := &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}
		if w.Events.First(subject, "down") {
			w.Events.Warn(subject, names.KeptDown, "%s For the next step, run: csi-node-provisioner explain pod/%s -n %s", f.Cause, pod.Name, pod.Namespace)
		}
	}
	w.Metrics.PodsDown.Set(float64(down))
}

// warningsBeside returns the warnings on pods, for each namespace in which one waits for its mounts. Only an event tells why it does.
func (w *Diagnoser) warningsBeside(ctx context.Context, pods []*model.Pod) map[string][]corev1.Event {
	warnings := map[string][]corev1.Event{}
	for _, pod := range pods {
		if _, listed := warnings[pod.Namespace]; listed || !pod.AwaitsMounts() || w.eventsForbidden {
			continue
		}
		warnings[pod.Namespace] = nil
		list, err := w.API.Events(pod.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "type=Warning,involvedObject.kind=Pod"})
		if err != nil {
			klog.FromContext(ctx).Error(err, "Cannot list events, so a failed mount raises no alert")
			w.eventsForbidden = apierrors.IsForbidden(err)
			continue
		}
		warnings[pod.Namespace] = list.Items
	}
	return warnings
}

func (w *Diagnoser) countClaims(cluster *diagnosis.Cluster) {
	var stuck, stalled float64
	for _, c := range cluster.Busy() {
		f := cluster.CaseOf(c, nil, time.Now()).Finding()
		if f.Stuck() {
			stuck++
		}
		if f.Reason == diagnosis.MoveStalled || f.Reason == diagnosis.MoveBlocked {
			stalled++
		}
	}
	w.Metrics.StuckClaims.Set(stuck)
	w.Metrics.StalledMoves.Set(stalled)
}
