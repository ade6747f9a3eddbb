package diagnosis

import (
	"context"
	"encoding/json"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A scene starts well: claim data is bound on node a, where its pod runs, and node b is free.
type scene struct {
	node   *corev1.Node
	report model.Report
	class  *storagev1.StorageClass
	pvc    *corev1.PersistentVolumeClaim
	pv     *corev1.PersistentVolume
	pod    *corev1.Pod
	// age is how long it has been so.
	age        time.Duration
	leaderless bool
	// split gives the pod a second claim, on node b.
	split bool
	// gathered adds what the commands read besides the view.
	gathered func(*Case)
	warnings Warnings
}

type twist func(*scene)

func gi(size string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size + "Gi")}
}

func mount(claim string) corev1.Volume {
	return corev1.Volume{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}}
}

func roomyReport() model.Report {
	return model.Report{
		State: model.Ready, Serves: model.Resize | model.Modify,
		Space: map[string]model.FreeSpace{fakecluster.Driver: {Free: new(int64(10 << 30))}},
	}
}

func readyNode(name string) *corev1.Node {
	node := fakecluster.Node(name)
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	node.Status.Allocatable = corev1.ResourceList{corev1.ResourcePods: resource.MustParse("10")}
	return node
}

func newScene(twists ...twist) *scene {
	s := &scene{node: readyNode("a"), report: roomyReport(), class: fakecluster.Class(nil), gathered: func(*Case) {}}
	s.pvc, s.pv = fakecluster.Bound("data", "a")
	s.pvc.CreationTimestamp = metav1.Now()
	s.pvc.Spec.Resources.Requests, s.pvc.Status.Capacity = gi("1"), gi("1")
	s.pod = &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: fakecluster.Namespace, Name: "db", CreationTimestamp: metav1.Now()},
		Spec:       corev1.PodSpec{NodeName: "a", Volumes: []corev1.Volume{mount("data")}},
		Status:     corev1.PodStatus{Phase: corev1.PodRunning},
	}
	for _, twist := range twists {
		twist(s)
	}
	return s
}

func (s *scene) stage(c *fakecluster.Cluster) *Cluster {
	c.Add(s.class, s.pvc, readyNode("b"), fakecluster.Heartbeat("b", roomyReport()))
	if s.node != nil {
		c.Add(s.node, fakecluster.Heartbeat("a", s.report))
	}
	if s.pv != nil {
		c.Add(s.pv)
	}
	if s.split {
		pvc, pv := fakecluster.Bound("wal", "b")
		c.Add(pvc, pv)
		s.pod.Spec.Volumes = append(s.pod.Spec.Volumes, mount("wal"))
	}
	c.Start(func(context.Context) {})
	return &Cluster{View: c.View, Grace: DefaultGrace, Led: !s.leaderless, Leaderless: s.leaderless, Running: &state.RunningPods{}}
}

func (s *scene) now() time.Time { return time.Now().Add(s.age) }

func (s *scene) claimCase(cluster *Cluster) Case {
	var pod *model.Pod
	if s.pod != nil {
		pod = model.PodOf(s.pod)
	}
	q := cluster.CaseOf(model.ClaimOf(s.pvc), pod, s.now())
	q.Warnings = s.warnings
	s.gathered(&q)
	return q
}

func play(t *testing.T, twists []twist, judge func(*scene, *Cluster) Finding) (f Finding) {
	fakecluster.Test(t, func(_ *testing.T, c *fakecluster.Cluster) {
		s := newScene(twists...)
		f = judge(s, s.stage(c))
	})
	return f
}

func aged(d time.Duration) twist { return func(s *scene) { s.age = d } }
func leaderless(s *scene)        { s.leaderless = true }
func podless(s *scene)           { s.pod = nil }
func nodeGone(s *scene)          { s.node = nil }
func cordoned(s *scene)          { s.node.Spec.Unschedulable = true }
func driverAway(s *scene)        { s.report.State = model.Stopped }
func gathering(add func(*Case)) twist {
	return func(s *scene) { s.gathered = add }
}

func blind(s *scene) {
	s.gathered = func(q *Case) { q.Cluster, q.PV, q.Blind = nil, nil, true }
}

func warned(reason names.Reason) twist {
	return func(s *scene) { s.warnings = Warnings{{Reason: reason, Message: "it broke", Time: time.Now()}} }
}

func noted(key, value string) twist { return func(s *scene) { s.pvc.Annotations[key] = value } }

func starting(s *scene) { s.pod.Status.Phase = corev1.PodPending }

func unschedulable(s *scene) {
	s.pod.Spec.NodeName = ""
	s.pod.Status = corev1.PodStatus{Phase: corev1.PodPending, Conditions: []corev1.PodCondition{
		{Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable, Message: "0/2 nodes are available"},
	}}
}

// selected has the claim wait for node a, and unselected for the scheduler.
func selected(s *scene) {
	unschedulable(s)
	s.pv, s.pvc.Spec.VolumeName, s.pvc.Status = nil, "", corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimPending}
}

func unselected(s *scene) {
	selected(s)
	delete(s.pvc.Annotations, names.SelectedNode)
}

func growing(s *scene) { s.pvc.Spec.Resources.Requests = gi("2") }

func modifying(s *scene) { s.pvc.Spec.VolumeAttributesClassName = new("fast") }

func condition(kind corev1.PersistentVolumeClaimConditionType) twist {
	return func(s *scene) {
		s.pvc.Status.Conditions = []corev1.PersistentVolumeClaimCondition{{Type: kind, Message: "it broke"}}
	}
}

func moveIs(status model.MoveStatus) twist {
	return func(s *scene) {
		status.From, status.To, status.Advanced = "a", "b", time.Now().Unix()
		encoded, _ := json.Marshal(status) // Plain values always encode.
		s.pvc.Annotations[names.MoveStatus] = string(encoded)
	}
}

func released(policy corev1.PersistentVolumeReclaimPolicy) twist {
	return func(s *scene) {
		s.pv.Status.Phase, s.pv.Spec.PersistentVolumeReclaimPolicy = corev1.VolumeReleased, policy
	}
}
