package move

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/transfer"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// maxFailures bounds the passes that may fail in one try.
const maxFailures = 3

// copyLive makes the first pass, while the workload runs.
func (r *run) copyLive(ctx context.Context) (v1alpha1.Phase, error) {
	live := slices.DeleteFunc(slices.Clone(r.parts), func(p part) bool { return p.OnePass })
	if err := r.copy(ctx, transfer.Live, live); err != nil {
		return "", err
	}
	for _, p := range live {
		if err := r.noteCopied(ctx, p); err != nil {
			return "", err
		}
	}
	r.try().Attempt++
	return v1alpha1.Evicting, nil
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

// copy returns nil once the parts have reached a stage.
func (r *run) copy(ctx context.Context, stage transfer.Stage, parts []part) error {
	report, err := r.copier.Run(ctx, r.job(parts...), stage)
	if err != nil {
		return err
	}
	r.noteProgress(report.Progress)
	for _, p := range parts {
		if bytes := report.Oversized[p.name]; bytes > 0 {
			p.DataBytes = bytes
			return r.elsewhere("claim %s holds %s, and node %s has room for %s", p.Claim.Name, model.Size(bytes), r.status.To, model.Size(p.Room))
		}
		if report.Unmountable == p.name {
			p.OnePass = true
			return r.startPassOver("the movers to start again without claim %s, which cannot be mounted twice", p.Claim.Name)
		}
	}
	if report.Failure != "" {
		return r.passFailed(report.Failure)
	}
	if report.Waiting != "" {
		return waitFor("%s", report.Waiting)
	}
	return nil
}

func (r *run) passFailed(why string) error {
	r.try().Failures++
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
	if !r.try().Fenced {
		r.status.AdvancedAt = now()
	}
	return waitFor(format, args...)
}

// noteProgress takes a reading, which may be nil. One without work only shows that no log could be read.
func (r *run) noteProgress(read *mover.Progress) {
	last := r.status.Progress
	if read == nil || read.Work == 0 || (read.Bytes == last.Bytes && read.Work == last.Work) {
		return
	}
	r.status.Progress = v1alpha1.Progress{Bytes: read.Bytes, TotalBytes: read.Total, BytesPerSecond: read.Rate, Work: read.Work}
	if read.Total > 0 {
		r.status.Progress.Summary = fmt.Sprintf("%.0f%%", 100*float64(read.Bytes)/float64(read.Total))
	}
	r.status.AdvancedAt = now()
}
