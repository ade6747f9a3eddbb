// Package transfer copies the volumes of a move, and hides how: the movers' pods, their key and their progress.
// Every call starts from live reads, and can be repeated or cut short at any point.
package transfer

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Job is the copying for one try of a move.
type Job struct {
	// Name starts the names of all that is made for it, and Owner has those collected if the move is removed.
	Name  string
	Owner metav1.OwnerReference
	// Attempt numbers the pass. A new number starts it over.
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
	// Room is the most data that the target has space for, or zero if that is not known.
	Room int64
}

// A Stage is how far a job is to be taken.
type Stage int

const (
	// Live copies while the workload runs.
	Live Stage = iota
	// StandBy gets as ready for the last pass as can be while the workload runs.
	StandBy
	// Last makes the target equal to the source, and flushes it.
	Last
)

// A Report says how a job stands. It has reached its stage if Waiting and Failure are both empty.
type Report struct {
	// Waiting says what the job waits for.
	Waiting string
	// Failure says why the attempt will not succeed.
	Failure string
	// Progress is nil unless it has just been read.
	Progress *mover.Progress
	// Unmountable names a volume that the driver does not mount beside its workload.
	Unmountable string
	// Oversized holds the bytes of data of the volumes that do not fit their Room.
	Oversized map[string]int64
}

// Pods is what is needed of the pods in our namespace.
type Pods interface {
	client.Store[corev1.Pod]
	List(context.Context, metav1.ListOptions) (*corev1.PodList, error)
}

// Settings shape the movers.
type Settings struct {
	Image, ServiceAccount string
	// Bandwidth is in bytes a second, or zero for no limit.
	Bandwidth int64
	Pod       PodSettings
}

// Movers copies each volume between a pair of pods.
type Movers struct {
	Settings
	Pods       Pods
	Secrets    client.Store[corev1.Secret]
	ConfigMaps client.Store[corev1.ConfigMap]
	// Log returns the end of a pod's log, or nothing if that cannot be read.
	Log func(ctx context.Context, pod string) []byte

	// measured holds when each job's progress was last read.
	measured loop.Map[string, time.Time]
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
		if err := m.pairFor(job, v, stage, current).advance(ctx, &report); err != nil {
			return report, err
		}
	}
	report.Progress = m.measure(ctx, job, pods)
	return report, nil
}

func (j Job) attemptName() string { return fmt.Sprint("-pass", j.Attempt) }

// Stop removes a job's movers, and first their key: a create that is still on its way then does no harm.
// It says what it waits for, or returns "". With force it does not wait for a node to confirm that its pods have stopped.
func (m *Movers) Stop(ctx context.Context, job Job, force bool) (waiting string, err error) {
	m.measured.Delete(job.Name)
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

// measure sums up the progress of the movers that run, at most once a second. They have no access to the API, so it reads their logs.
func (m *Movers) measure(ctx context.Context, job Job, pods []*corev1.Pod) *mover.Progress {
	sending := slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return strings.HasSuffix(pod.Name, send) && started(pod) })
	if last, _ := m.measured.Get(job.Name); !sending || time.Since(last) < time.Second {
		return nil
	}
	m.measured.Set(job.Name, time.Now())
	var sum mover.Progress
	for _, pod := range pods {
		if !started(pod) {
			continue
		}
		one := mover.LastProgress(m.Log(ctx, pod.Name))
		sum.Bytes += one.Bytes
		sum.Total += one.Total
		sum.Rate += one.Rate
		sum.Work += one.Work
	}
	return &sum
}

// LogOf returns the Log function for a namespace's pods.
func LogOf(pods typedcorev1.PodInterface) func(context.Context, string) []byte {
	return func(ctx context.Context, pod string) []byte {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		log, _ := pods.GetLogs(pod, &corev1.PodLogOptions{TailLines: new(int64(5)), LimitBytes: new(int64(16 << 10))}).DoRaw(ctx)
		return log
	}
}
