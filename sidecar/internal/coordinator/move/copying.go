package move

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/transfer"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// maxFailures bounds the attempts that may fail in one try.
const maxFailures = 3

// copyLive copies while the workload runs.
func (r *run) copyLive(ctx context.Context) (v1alpha1.Phase, error) {
	_, err := r.catchUp(ctx)
	return v1alpha1.Evicting, err
}

// catchUp returns the pods that have the old volumes, once all is ready for the last pass.
func (r *run) catchUp(ctx context.Context) ([]*corev1.Pod, error) {
	pods, err := r.users(ctx)
	if err != nil {
		return nil, err
	}
	stage := transfer.Live
	if r.workloadIsDown(pods) {
		stage = transfer.StandBy
	}
	report, err := r.copy(ctx, stage)
	if err != nil {
		return nil, err
	}
	r.status.Progress = v1alpha1.Progress{}
	r.expectDowntime(report.Progress.Estimate)
	return pods, r.each(func(p part) error {
		if !slices.Contains(report.CaughtUp, p.name) {
			return nil
		}
		return r.noteCopied(ctx, p)
	})
}

// workloadIsDown does not take a restart for that, or the pod would be kept down for the whole copy.
func (r *run) workloadIsDown(pods []*corev1.Pod) bool {
	absence := timer{r.try().Name, "workload"}
	if len(pods) > 0 {
		r.try().InUse = true
		r.timers.Delete(absence)
		return false
	}
	return !r.try().InUse || r.timers.Left(absence, r.grace/3) <= 0
}

// noteCopied dates a new volume, in case it outlives the old.
func (r *run) noteCopied(ctx context.Context, p part) error {
	target, err := client.Get(ctx, r.pvs, p.Target)
	if target == nil || target.Annotations[names.CopiedAt] != "" {
		return err
	}
	dateCopy(target)
	return client.UpdatePV(ctx, r.pvs, target)
}

func dateCopy(pv *corev1.PersistentVolume) {
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, names.CopiedAt, time.Now().UTC().Format(time.RFC3339))
}

// copy returns no error once the parts have reached a stage.
func (r *run) copy(ctx context.Context, stage transfer.Stage) (transfer.Report, error) {
	report, err := r.copier.Run(ctx, r.job(r.parts...), stage)
	if err != nil {
		return report, err
	}
	for _, p := range r.parts {
		if bytes := report.Oversized[p.name]; bytes > 0 {
			p.DataBytes = bytes
			return report, r.elsewhere("claim %s holds %s, and node %s has room for %s", p.Claim.Name, model.Size(bytes), r.status.To, model.Size(p.Room))
		}
		if report.Unmountable == p.name {
			p.OnePass = true
			return report, r.startPassOver("the movers to start again without claim %s, which cannot be mounted twice", p.Claim.Name)
		}
	}
	if report.Failure != "" {
		return report, r.passFailed(report.Failure)
	}
	if report.Waiting != "" {
		r.noteProgress(report.Progress)
		return report, waitFor("%s%s", report.Waiting, r.whyAgain(report.Progress))
	}
	return report, nil
}

// whyAgain says why the progress has gone back to zero, if it has.
func (r *run) whyAgain(read transfer.Progress) string {
	if read.Pass > 1 {
		return fmt.Sprintf(" (pass %d)", read.Pass)
	}
	if why := r.try().LastFailure; why != "" {
		return fmt.Sprintf(" (attempt %d, as the last failed: %s)", r.try().Failures+1, why)
	}
	return ""
}

func (r *run) passFailed(why string) error {
	r.try().Failures++
	r.try().LastFailure = why
	switch {
	case r.status.EvictedAt != nil:
		return undo(v1alpha1.Failed, "the last pass failed: %s", why) // The pod must not stay down for another.
	case r.try().Failures >= maxFailures:
		return undo(v1alpha1.Failed, "the copy failed %d times: %s", maxFailures, why)
	}
	return r.startPassOver("another attempt, as the copy failed: %s", why)
}

func (r *run) startPassOver(format string, args ...any) error {
	r.try().Attempt++
	r.status.Progress = v1alpha1.Progress{}
	if !r.try().Fenced {
		r.status.AdvancedAt = now()
	}
	return waitFor(format, args...)
}

// noteProgress passes over a reading with less work than the last, which only shows that a log could not be read.
func (r *run) noteProgress(read transfer.Progress) {
	if read.Work <= r.status.Progress.Work {
		return
	}
	r.status.Progress = v1alpha1.Progress{Bytes: read.Bytes, TotalBytes: read.Total, BytesPerSecond: read.Rate, Work: read.Work}
	if read.Total > 0 {
		r.status.Progress.Summary = fmt.Sprintf("%.0f%%", 100*float64(read.Bytes)/float64(read.Total))
	}
	if read.Total > 0 && read.Pass > 1 {
		r.status.Progress.Summary += fmt.Sprint(" of pass ", read.Pass)
	}
	r.status.AdvancedAt = now()
}
