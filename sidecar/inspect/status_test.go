package inspect

import (
	"errors"
	"maps"
	"slices"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotfake "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1/fake"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

func addServing(c *fakecluster.Cluster, node string, report model.Report) {
	report.State = model.Ready
	heartbeat := fakecluster.Heartbeat(node, report)
	heartbeat.Spec.RenewTime = new(metav1.NowMicro())
	c.Add(fakecluster.Node(node), heartbeat)
}

func addBound(c *fakecluster.Cluster, name, node string) {
	pvc, pv := fakecluster.Bound(name, node)
	pvc.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	c.Add(pvc, pv)
}

// statusWith answers the list of snapshots with listErr, or else with one on node "snapshots".
func statusWith(t *testing.T, c *fakecluster.Cluster, listErr error) DriverStatus {
	c.API.PrependReactor("list", "volumesnapshotcontents", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, &snapshotv1.VolumeSnapshotContentList{Items: []snapshotv1.VolumeSnapshotContent{{
			ObjectMeta: metav1.ObjectMeta{Name: "content", Labels: map[string]string{names.SnapshotNode: "snapshots"}},
			Spec:       snapshotv1.VolumeSnapshotContentSpec{Driver: fakecluster.Driver},
		}}}, listErr
	})
	sources := datasource.Client{Core: c.API.CoreV1(), Snapshots: &snapshotfake.FakeSnapshotV1{Fake: &c.API.Fake}}
	inspector := &Inspector{cluster: &survey.Cluster{API: c.API, Sources: sources}}
	status, err := inspector.Status(t.Context(), fakecluster.Driver)
	if err != nil {
		t.Fatal(err)
	}
	return status
}

func TestStatusCountsWhatIsOnEachNode(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(fakecluster.Class(nil))
		addServing(c, "busy", model.Report{Space: map[string]model.FreeSpace{fakecluster.Driver: {}}})
		addServing(c, "creating", model.Report{OpenRecords: 1})
		addServing(c, "empty", model.Report{})
		addServing(c, "orphans", model.Report{Audit: &model.Audit{Unmatched: []string{"x", "y"}}})
		addServing(c, "snapshots", model.Report{})
		addBound(c, "data", "busy")
		addBound(c, "logs", "busy")
		addBound(c, "lost", "gone")

		status := statusWith(t, c, nil)
		cells := map[string]string{}
		for _, n := range status.Nodes {
			cells[n.Node] = n.volumesCell()
			if n.Empty != (n.Node == "empty") {
				t.Errorf("node %s is empty: %t", n.Node, n.Empty)
			}
		}
		want := map[string]string{"busy": "2", "creating": "0+1", "empty": "0", "orphans": "0+2", "snapshots": "0+1"}
		if !maps.Equal(cells, want) {
			t.Errorf("the counts are %v, want %v", cells, want)
		}
		if busy := status.Nodes[0]; busy.Classes[0].RequestedBytes != 2<<30 || !busy.AtRisk {
			t.Errorf("the node with the data is %+v", busy)
		}
		if lost := describeEach(status.LostNodes, LostNode.describe); !slices.Equal(lost, []string{"gone, with 1 volume, for shop/lost"}) {
			t.Errorf("the lost nodes are %q", lost)
		}
	})
}

func TestNoNodeIsEmptyWhileSnapshotsAreUncounted(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		addServing(c, "a", model.Report{})
		status := statusWith(t, c, apierrors.NewForbidden(snapshotv1.Resource("volumesnapshotcontents"), "", errors.New("no role")))
		if status.Nodes[0].Empty || status.Uncounted == "" {
			t.Errorf("the status is %+v", status)
		}
	})
}

func TestWhatNeedsAttention(t *testing.T) {
	const snapshotsOff = "off: sending snapshots to their nodes; to turn it on, allow it"
	noSnapshots := apierrors.NewNotFound(snapshotv1.Resource("volumesnapshotcontents"), "")
	for name, tc := range map[string]struct {
		report  model.Report
		listErr error
		want    bool
	}{
		"an orphan":                       {report: model.Report{Audit: &model.Audit{Unmatched: []string{"x"}}}},
		"a missing volume":                {report: model.Report{Audit: &model.Audit{Missing: []string{"pvc-data"}}}, want: true},
		"no right to snapshots, and none": {report: model.Report{Problems: []string{snapshotsOff}}, listErr: noSnapshots},
		"no right to snapshots, and some": {report: model.Report{Problems: []string{snapshotsOff}}, want: true},
	} {
		fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
			pvc, pv := fakecluster.Bound("data", "a")
			pv.Name, pvc.Spec.VolumeName = "pvc-data", "pvc-data"
			tc.report.Unrouted = true
			c.Add(pvc, pv, fakecluster.Node("bare"))
			addServing(c, "a", tc.report)
			status := statusWith(t, c, tc.listErr)
			if status.Troubled() != tc.want || (len(status.Notes) > 0) != (tc.listErr != nil) {
				t.Errorf("with %s, the status is %+v", name, status)
			}
		})
	}
}
