package diagnosis

import (
	"errors"
	"flag"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kept"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

var update = flag.Bool("update", false, "rewrite the tables of docs/troubleshooting.md")

// A row wants a reason, and some words in the cause or the advice.
type row struct {
	want  Reason
	says  string
	judge func(*scene, *Cluster) Finding
	given []twist
}

func claim(want Reason, says string, given ...twist) row {
	return row{want, says, func(s *scene, c *Cluster) Finding { return s.claimCase(c).Finding() }, given}
}

func judgePod(s *scene, c *Cluster) Finding {
	return PodCase{Pod: model.PodOf(s.pod), Claims: []Case{s.claimCase(c)}, Warnings: s.warnings, Now: s.now()}.Finding()
}

func pod(want Reason, says string, given ...twist) row { return row{want, says, judgePod, given} }

func volume(want Reason, says string, given ...twist) row {
	return row{want, says, func(s *scene, c *Cluster) Finding {
		f, _ := VolumeCase{Cluster: c, Now: s.now(), PV: model.VolumeOf(s.pv), Released: time.Now(), Warnings: s.warnings}.Finding()
		return f
	}, given}
}

func node(want Reason, says string, hold kept.Hold, given ...twist) row {
	return row{want, says, func(s *scene, c *Cluster) Finding {
		q := NodeCase{Cluster: c, Name: "a", Drain: DrainOf(c.View, c.Nodes.Get("a"), hold, hold.Count() > 0)}
		if f := judgePod(s, c); f.Down {
			q.Pods = []Finding{f}
		}
		return q.Finding()
	}, given}
}

func snapshot(want Reason, says string, q SnapshotCase) row {
	return row{want, says, func(s *scene, c *Cluster) Finding {
		q.Cluster, q.PV, q.Bound = c, model.VolumeOf(s.pv), q.Content != nil
		return q.Finding()
	}, nil}
}

func plain(want Reason, says string, f Finding) row {
	return row{want, says, func(*scene, *Cluster) Finding { return f }, nil}
}

var (
	copying = moveIs(model.MoveStatus{Phase: v1alpha1.Copying})
	syncing = moveIs(model.MoveStatus{Phase: v1alpha1.Syncing})
	blocked = moveIs(model.MoveStatus{Phase: v1alpha1.Evicting, Actor: "its owner", Pod: "db"})
	staying = kept.Hold{Staying: []string{"shop/data"}}
)

var rows = []row{
	claim(Bound, "on node a"),
	claim(Provisioning, "Node a is making", selected),
	claim(StillPending, "has waited 1m0s", selected, aged(time.Minute)),
	claim(WaitingForPod, "WaitForFirstConsumer", unselected, podless, aged(time.Hour)),
	claim(WaitingForPod, "gate later", unselected, func(s *scene) { s.pod.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "later"}} }),
	claim(WaitingForPopulator, "populator", selected, gathering(func(q *Case) { q.Claim.Populated = true })),
	claim(ClassMissing, "Mark a class as the default", unselected, func(s *scene) { s.pvc.Spec.StorageClassName = nil }),
	claim(ClassMissing, "does not exist", unselected, gathering(func(q *Case) { q.Classless = true })),
	claim(PVMissing, "adopt", func(s *scene) { s.pv = nil }),
	claim(PVUnavailable, "kubectl patch pv data", released(corev1.PersistentVolumeReclaimRetain), func(s *scene) { s.pvc.Status.Phase = corev1.ClaimPending }),
	claim(NoSidecar, "no node runs", selected, gathering(func(q *Case) { q.Cluster = nil })),
	claim(NoCoordinator, "reaches no node", selected, leaderless),
	claim(NoCoordinator, "stands still", copying, leaderless),
	claim(RoutingRefused, "it broke", selected, warned(names.RoutingRefused)),
	claim(InvalidAnnotation, "maybe", unselected, noted(names.EveryNode, "maybe")),
	claim(EveryNodeRefused, "every node", unselected, noted(names.EveryNode, "true")),
	claim(PodHasNodeName, "nodeSelector", unselected, func(s *scene) { s.pod.Spec.NodeName = "a" }),
	claim(PodOnWrongNode, "is on node b", starting, func(s *scene) { s.pod.Spec.NodeName = "b" }),
	claim(NotScheduled, "0/2 nodes", unselected),
	claim(NoNodeFits, "100Gi", unselected, func(s *scene) { s.pvc.Spec.Resources.Requests = gi("100") }),
	claim(SelectedNodeUnserved, "cannot answer", selected, driverAway),
	claim(SourceNotReady, "its source", selected, gathering(func(q *Case) { q.SourceTrouble = errors.New("its source") })),
	claim(SourceUnreachable, "on node gone", unselected, gathering(func(q *Case) { q.Copied = []placement.Source{{Node: "gone"}} })),
	claim(WaitingForOldVolume, "an old volume", selected, gathering(func(q *Case) { q.Hold = &state.Hold{For: "an old volume", Advice: "Adopt it."} })),
	claim(ProvisioningFailed, "it broke", selected, warned(names.ProvisioningFailed)),
	claim(VolumesSplit, "move pvc/wal -n shop --to a", unschedulable, func(s *scene) { s.split = true }),
	claim(VolumeNodeUnserved, "Start the driver", driverAway),
	claim(VolumeMissing, "does not have", func(s *scene) { s.report.Audit = &model.Audit{Missing: []string{"data"}} }),
	claim(NodeLost, "no longer exists", nodeGone),
	claim(Terminating, "being deleted", func(s *scene) { s.pvc.DeletionTimestamp = new(metav1.Now()) }),

	claim(Resizing, "growing", growing),
	claim(Unknown, "gone on for 10m0s", growing, aged(10*time.Minute)),
	claim(Resizing, "once a pod mounts it", growing, podless, condition(corev1.PersistentVolumeClaimFileSystemResizePending), aged(time.Hour)),
	claim(ResizeOff, "--enable-resize", growing, func(s *scene) { s.report.Serves = 0 }),
	claim(ResizeFailed, "move pvc/data", growing, condition(corev1.PersistentVolumeClaimControllerResizeError)),
	claim(ResizeFailed, "Kubelet", growing, condition(corev1.PersistentVolumeClaimNodeResizeError)),
	claim(Modifying, "fast", modifying),
	claim(ModifyOff, "--enable-modify", modifying, func(s *scene) { s.report.Serves = 0 }),
	claim(ModifyFailed, "it broke", modifying, condition(corev1.PersistentVolumeClaimVolumeModifyVolumeError)),
	claim(AttributesClassMissing, "fast", modifying, func(s *scene) {
		s.pvc.Status.ModifyVolumeStatus = &corev1.ModifyVolumeStatus{Status: corev1.PersistentVolumeClaimModifyVolumePending}
	}),

	claim(Moving, "to node b", copying),
	claim(MoveStalled, "--cancel", copying, aged(10*time.Minute)),
	claim(MoveBlocked, "kubectl cordon a && kubectl delete pod db -n shop", blocked),
	claim(MoveBlocked, "go on: kubectl delete pod db -n shop", blocked, cordoned),
	claim(MoveRefused, "no room", moveIs(model.MoveStatus{Phase: v1alpha1.Refused, Message: "no room"})),
	claim(MoveRefused, "moves are off", noted(names.MoveTo, "b")),
	claim(MoveFailed, "it broke", moveIs(model.MoveStatus{Phase: v1alpha1.Failed, Message: "it broke"})),

	claim(Bound, "is bound", blind),
	claim(Provisioning, "waits", blind, selected),
	claim(StillPending, "it broke", blind, selected, warned(names.ProvisioningFailed)),
	claim(MoveStalled, "no progress", blind, copying, aged(time.Hour)),

	pod(Bound, "is on node a"),
	pod(Bound, "is on node a", cordoned),
	pod(PodCannotRunAtVolume, "kubectl uncordon a", unschedulable, cordoned),
	pod(PodCannotRunAtVolume, "kubectl uncordon a", unschedulable, cordoned, moveIs(model.MoveStatus{Phase: v1alpha1.Failed})),
	pod(PodCannotRunAtVolume, "cannot run", unschedulable, func(s *scene) { s.pod.Spec.NodeSelector = map[string]string{"disk": "fast"} }),
	pod(Moving, "down for 5s", unschedulable, syncing, aged(5*time.Second)),
	pod(DownForMove, "--cancel", unschedulable, syncing, aged(2*time.Minute)),
	pod(MountFailed, "it broke", starting, warned("FailedMount")),
	pod(Bound, "is on node a", starting, warned("FailedMount"), aged(time.Hour)),
	pod(Provisioning, "0/2 nodes", unschedulable),
	pod(Unknown, "0/2 nodes", unschedulable, aged(time.Minute)),
	pod(Unknown, "volume node affinity", blind, unschedulable, aged(time.Minute), func(s *scene) { s.pod.Status.Conditions[0].Message = "volume node affinity conflict" }),
	plain(NoClaims, "no claim", PodCase{}.Finding()),
	plain(ClaimMissing, "data", PodCase{Pod: &model.Pod{}, Missing: "data"}.Finding()),
	plain(NoPods, "describe sts db", Workload("sts", "shop", "db", 1, nil)),
	plain(Moving, "down for storage", Workload("sts", "shop", "db", 2, []Finding{{Reason: Bound}, {Reason: Moving, Down: true}})),

	volume(Available, "waits", func(s *scene) { s.pv.Status.Phase = corev1.VolumeAvailable }),
	volume(Retained, "Retain", released(corev1.PersistentVolumeReclaimRetain)),
	volume(Deleting, "being deleted", released(corev1.PersistentVolumeReclaimDelete)),
	volume(Unknown, "is not deleted", released(corev1.PersistentVolumeReclaimDelete), aged(time.Hour)),
	volume(DeleteFailed, "it broke", released(corev1.PersistentVolumeReclaimDelete), warned(names.VolumeFailedDelete)),
	plain(Terminating, "example.com/backup", first(VolumeCase{PV: &model.Volume{Released: true, Terminating: true}, Holders: []string{"example.com/backup"}}.Finding())),
	plain(OtherProvisioner, "not a CSI volume", first(VolumeCase{PV: &model.Volume{Released: true, Deletable: true}}.Finding())),

	node(NodeReady, "serves", kept.Hold{}),
	node(NodeReady, "It is cordoned", kept.Hold{}, cordoned),
	node(PodCannotRunAtVolume, "pending pod", kept.Hold{}, cordoned, unschedulable),
	node(NodeUnserved, "Start", kept.Hold{}, driverAway),
	node(NodeFailing, "Mend", kept.Hold{}, func(s *scene) { s.report.State = model.Failing }),
	node(DrainHeld, "shop/data", staying, func(s *scene) { s.node.DeletionTimestamp = new(metav1.Now()) }),
	node(Draining, "shop/data", staying, cordoned),
	{VolumeDisplaced, "adopt", func(_ *scene, c *Cluster) Finding {
		return NodeCase{Cluster: c, Name: "a", Found: findings.Findings{Displaced: []*model.Volume{{}}}}.Finding()
	}, nil},

	snapshot(Snapshotting, "waits", SnapshotCase{}),
	snapshot(NoSnapshotController, "installed", SnapshotCase{Age: time.Minute}),
	snapshot(SnapshotNotRouted, "lacks the label", SnapshotCase{Age: time.Minute, Content: &model.Content{}}),
	snapshot(SnapshotUnserved, "csi-snapshotter", SnapshotCase{Age: time.Minute, Content: &model.Content{Node: "a"}}),
	snapshot(SnapshotFailed, "it broke", SnapshotCase{Failure: "it broke", Content: &model.Content{Node: "a"}}),
	snapshot(SnapshotReady, "on node a", SnapshotCase{Ready: true, Content: &model.Content{Node: "a"}}),
	snapshot(Unknown, "not ready after", SnapshotCase{Age: time.Hour, Content: &model.Content{Node: "a", Answered: true}}),
}

func first(f Finding, _ bool) Finding { return f }

func TestFindings(t *testing.T) {
	for _, r := range rows {
		t.Run(string(r.want), func(t *testing.T) {
			f := play(t, r.given, r.judge)
			if f.Reason != r.want || !strings.Contains(f.Cause+" "+f.Advice, r.says) {
				t.Errorf("want %q, got %s: %s %s", r.says, f.Reason, f.Cause, f.Advice)
			}
		})
	}
}

func TestEachReasonHasARow(t *testing.T) {
	for _, e := range catalogue {
		if !slices.ContainsFunc(rows, func(r row) bool { return r.want == e.reason }) {
			t.Errorf("%s is not tested", e.reason)
		}
	}
}

// Whatever else is wrong, a pod that the scheduler has turned down for an hour is down, and its finding is stuck.
func TestAPodThatStaysDownIsNeverFine(t *testing.T) {
	besides := []twist{
		func(*scene) {}, cordoned, driverAway, leaderless, growing, modifying, copying, syncing, selected, unselected,
		moveIs(model.MoveStatus{Phase: v1alpha1.Queued}), moveIs(model.MoveStatus{Phase: v1alpha1.Failed}), noted(names.MoveTo, "b"),
	}
	for i, one := range besides {
		for j, other := range besides {
			f := play(t, []twist{unschedulable, aged(time.Hour), one, other}, judgePod)
			if !f.Down || !f.Stuck() || f.Advice == "" {
				t.Errorf("with twists %d and %d: %+v", i, j, f)
			}
		}
	}
}

func TestManualHasTheReasons(t *testing.T) {
	const path = "../../../docs/troubleshooting.md"
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	byHand, _, _ := strings.Cut(string(page), "## Stuck\n")
	want := byHand + Tables()
	if *update {
		err = os.WriteFile(path, []byte(want), 0o600)
	} else if string(page) != want {
		err = errors.New("docs/troubleshooting.md is out of date: run make manifests")
	}
	if err != nil {
		t.Error(err)
	}
}
