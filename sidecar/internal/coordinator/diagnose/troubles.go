package diagnose

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// watchTroubles keeps the gauges that the alerts go by, from the same findings as the exit codes of the commands.
func (w *Diagnoser) watchTroubles(ctx context.Context) {
	cluster := &diagnosis.Cluster{View: w.View, Grace: w.Grace, Led: true, Running: &state.RunningPods{}}
	for loop.Pause(ctx, min(w.Grace/3, loop.ResyncPeriod)) {
		w.countPods(cluster)
		w.countClaims(cluster)
	}
}

func (w *Diagnoser) countPods(cluster *diagnosis.Cluster) {
	down := 0
	for _, pod := range cluster.LongPending(time.Now()) {
		f := cluster.PodCaseOf(pod, time.Now()).Finding()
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
