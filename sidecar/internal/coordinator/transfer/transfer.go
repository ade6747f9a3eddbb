// Package transfer copies the volumes of a move, and hides how: the movers' pods, their key and their progress.
// Every call starts from live reads, and can be repeated or cut short at any point.
package transfer

import (
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Job is the copying for one try of a move.
type Job struct {
	// Name starts the names of all that is made for it, and Owner has those collected if the move is removed.
	Name  string
	Owner metav1.OwnerReference
	// Attempt numbers the movers. A new number replaces them, and the new ones go on from what the target holds.
	Attempt int
	Volumes []Volume
	// MountTime is how long a live pass waits for a volume that is in use to be mounted.
	MountTime time.Duration
}

// A Volume is one volume to copy, between two claims of our namespace.
type Volume struct {
	Name                     string
	From, To                 string
	SourceClaim, TargetClaim string
	Block                    bool
	// Live volumes can be read while the workload runs. ReadAll ones are read whole in every pass.
	Live, ReadAll bool
	// Size is the capacity, and Room the most data that the target has space for, or zero if that is not known.
	Size, Room int64
}

// A Stage is how far a job is to be taken.
type Stage int

const (
	// Live catches up with the running workload, and gets ready for the last pass.
	Live Stage = iota
	// StandBy only gets ready, as for a workload that is down already.
	StandBy
	// Last makes the target equal to the source, and flushes it.
	Last
)

// A Report says how a job stands. It has reached its stage if Waiting and Failure are both empty.
type Report struct {
	// Waiting says what the job waits for.
	Waiting string
	// Failure says why the attempt will not succeed.
	Failure  string
	Progress Progress
	// CaughtUp names the volumes whose copy is as close as live passes get it.
	CaughtUp []string
	// Unmountable names a volume that the driver does not mount beside its workload.
	Unmountable string
	// Oversized holds the bytes of data of the volumes that do not fit their Room.
	Oversized map[string]int64
}

// Progress sums up a job's present passes.
type Progress struct {
	// Pass is the lowest of their numbers. Bytes of Total have been dealt with, at Rate bytes a second.
	Pass               int
	Bytes, Total, Rate int64
	// Work grows for as long as any mover does anything.
	Work int64
	// Estimate is how long the last pass should take. It is a sum, as the volumes may well share a disk and a link.
	Estimate time.Duration
}

func (p *Progress) add(sender mover.Status) {
	if p.Pass == 0 || (sender.Pass > 0 && sender.Pass < p.Pass) {
		p.Pass = sender.Pass
	}
	p.Bytes += sender.Bytes
	p.Total += sender.Total
	p.Rate += sender.Rate
	p.Work += sender.Work
	p.Estimate += sender.Estimate
}

// Pods is what is needed of the pods in our namespace.
type Pods interface {
	client.Store[corev1.Pod]
	List(context.Context, metav1.ListOptions) (*corev1.PodList, error)
	Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, options metav1.PatchOptions, subresources ...string) (*corev1.Pod, error)
}

// Settings shape the movers.
type Settings struct {
	Image, ServiceAccount string
	// Bandwidth limits live passes. It is in bytes a second, or zero for no limit.
	Bandwidth int64
	Pod       model.PodSettings
}

// Movers copies each volume between a pair of pods.
type Movers struct {
	Settings
	Pods       Pods
	Secrets    client.Store[corev1.Secret]
	ConfigMaps client.Store[corev1.ConfigMap]
	// Log returns the end of a pod's log.
	Log func(ctx context.Context, pod string) ([]byte, error)
}

// Prepare makes the key by which a job's movers know each other. Half of it is in a ConfigMap, which sidecars cannot read.
func (m *Movers) Prepare(ctx context.Context, job Job) error {
	secret := &corev1.Secret{ObjectMeta: job.Owned(job.Name), Immutable: new(true), Data: map[string][]byte{mover.SecretHalf: mover.NewHalf()}}
	if err := client.Create(ctx, m.Secrets, secret); err != nil {
		return fmt.Errorf("create the movers' key: %w", err)
	}
	salt := &corev1.ConfigMap{ObjectMeta: job.Owned(job.saltName()), Immutable: new(true), BinaryData: map[string][]byte{mover.RecordHalf: mover.NewHalf()}}
	if err := client.Create(ctx, m.ConfigMaps, salt); err != nil {
		return fmt.Errorf("create the movers' key: %w", err)
	}
	return nil
}

func (j Job) saltName() string { return j.Name + "-salt" }

// Owned is the metadata of an object that goes with the move, even if a write of it arrives after the move has ended.
func (j Job) Owned(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Labels: map[string]string{names.MovedBy: j.Name}, OwnerReferences: []metav1.OwnerReference{j.Owner}}
}

// Run takes a job's present attempt towards a stage.
func (m *Movers) Run(ctx context.Context, job Job, stage Stage) (report Report, err error) {
	pods, err := m.list(ctx, job)
	if err != nil {
		return report, err
	}
	current := map[string]*corev1.Pod{}
	var earlier []*corev1.Pod
	for _, pod := range pods {
		if strings.Contains(pod.Name, job.attemptName()+"-") {
			current[pod.Name] = pod
		} else {
			earlier = append(earlier, pod)
		}
	}
	if len(earlier) > 0 {
		report.Waiting, err = m.remove(ctx, earlier, false)
		return report, err
	}
	for _, v := range job.Volumes {
		if err := m.pairFor(job, v, stage).advance(ctx, current, &report); err != nil {
			return report, err
		}
	}
	return report, nil
}

func (j Job) attemptName() string { return fmt.Sprint("-copy", j.Attempt) }

// Stop removes a job's movers, and first their key: a create that is still on its way then does no harm.
// It says what it waits for, or returns "". With force it does not wait for a node to confirm that its pods have stopped.
func (m *Movers) Stop(ctx context.Context, job Job, force bool) (waiting string, err error) {
	if err := client.Delete(ctx, m.Secrets, job.Name); err != nil {
		return "", err
	}
	if err := client.Delete(ctx, m.ConfigMaps, job.saltName()); err != nil {
		return "", err
	}
	pods, err := m.list(ctx, job)
	if err != nil {
		return "", err
	}
	return m.remove(ctx, pods, force)
}

func (m *Movers) list(ctx context.Context, job Job) (pods []*corev1.Pod, err error) {
	list, err := m.Pods.List(ctx, metav1.ListOptions{LabelSelector: labels.Set{names.MovedBy: job.Name}.String()})
	if err != nil {
		return nil, fmt.Errorf("list the movers: %w", err)
	}
	for i := range list.Items {
		pods = append(pods, &list.Items[i])
	}
	return pods, nil
}

func (m *Movers) remove(ctx context.Context, pods []*corev1.Pod, force bool) (waiting string, err error) {
	var options metav1.DeleteOptions
	if force {
		options.GracePeriodSeconds = new(int64(0))
	}
	for _, pod := range pods {
		waiting = fmt.Sprintf("pod %s/%s to stop", pod.Namespace, pod.Name)
		if pod.DeletionTimestamp != nil && !force {
			continue
		}
		if err := client.Failure(m.Pods.Delete(ctx, pod.Name, options), "delete pod "+pod.Name); err != nil {
			return "", err
		}
	}
	return waiting, nil
}
