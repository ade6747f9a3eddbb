// Package fakecluster lets a controller's decisions be tested in milliseconds, on a fake
// clock and a fake client. That client ignores conflicts and selectors, so whatever
// depends on them belongs in the end-to-end tests.
package fakecluster

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/apiconn"

	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/features"
	featuretesting "k8s.io/client-go/features/testing"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Driver names the driver, and its one class. Namespace holds the claims and the Leases.
const (
	Driver    = "disk.example.com"
	Namespace = "shop"
	nodeKey   = Driver + "/node"
)

// A Cluster is a fake API server, and what a coordinator's controllers share.
type Cluster struct {
	t       *testing.T
	version atomic.Int64

	API     *fake.Clientset
	View    *state.View
	Events  *events.Recorder
	Writer  *client.Writer
	Metrics *metrics.Cluster
}

// Test runs a test in a synctest bubble, with an empty cluster.
func Test(t *testing.T, test func(*testing.T, *Cluster)) {
	featuretesting.SetFeatureDuringTest(t, features.WatchListClient, false) // The fake cannot stream a list.
	synctest.Test(t, func(t *testing.T) {
		c := &Cluster{t: t, API: fake.NewSimpleClientset(), Metrics: metrics.NewCluster(prometheus.NewRegistry())}
		c.API.PrependReactor("*", "leases", func(action clienttesting.Action) (bool, runtime.Object, error) {
			if write, isWrite := action.(clienttesting.CreateAction); isWrite {
				c.stamp(write.GetObject())
				write.GetObject().(metav1.Object).SetManagedFields(WrittenAt(time.Now()))
			}
			return false, nil, nil
		})
		c.View = state.New(state.Options{
			Client: c.API, Driver: Driver, LeaseNamespace: Namespace,
			LastLed: func(string) time.Time { return time.Time{} }, Age: new(apiconn.Clock).LeastAge,
		})
		c.Events = events.NewRecorder(t.Context(), c.API.CoreV1(), "test", "")
		t.Cleanup(c.Events.Close)
		c.Writer = client.NewWriter(c.API.CoreV1(), c.Events, true)
		test(t, c)
	})
}

// RefuseStaleLeases has updates of Leases conflict, as the API server would. Call it before anything runs.
func (c *Cluster) RefuseStaleLeases() {
	c.API.PrependReactor("update", "leases", func(action clienttesting.Action) (bool, runtime.Object, error) {
		lease := action.(clienttesting.UpdateAction).GetObject().(*coordinationv1.Lease)
		stored, err := c.API.Tracker().Get(action.GetResource(), Namespace, lease.Name)
		if err == nil && stored.(*coordinationv1.Lease).ResourceVersion != lease.ResourceVersion {
			return true, nil, apierrors.NewConflict(action.GetResource().GroupResource(), lease.Name, errors.New("it has changed"))
		}
		return false, nil, nil
	})
}

// Start fills the view, and then runs a controller until the test ends.
func (c *Cluster) Start(run func(context.Context)) {
	c.Go(c.View.Caches().Run)
	c.View.Caches().WaitSynced(c.t.Context())
	c.Go(run)
}

// Go runs a function until the test ends or stop is called.
func (c *Cluster) Go(run func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(c.t.Context())
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	stop = func() { cancel(); running.Wait() }
	c.t.Cleanup(stop)
	synctest.Wait()
	return stop
}

// Pass moves the bubble's clock on, and waits until everything that was due has happened.
func (*Cluster) Pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (c *Cluster) stamp(object runtime.Object) {
	object.(metav1.Object).SetResourceVersion(strconv.FormatInt(c.version.Add(1), 10))
}

// Add creates objects.
func (c *Cluster) Add(objects ...runtime.Object) {
	for _, object := range objects {
		c.stamp(object)
		if err := c.API.Tracker().Add(object); err != nil {
			c.t.Fatal(err)
		}
	}
	synctest.Wait()
}

// Claim returns a claim as it is now, or nil.
func (c *Cluster) Claim(name string) *model.Claim {
	claim, _ := client.Live{API: c.API.CoreV1()}.Claim(c.t.Context(), model.ClaimRef(Namespace, name, ""))
	return claim
}

// Said reports whether there is an event with this reason about the named object.
func (c *Cluster) Said(about string, reason names.Reason) bool {
	return slices.ContainsFunc(c.API.Actions(), func(action clienttesting.Action) bool {
		if write, isWrite := action.(clienttesting.CreateAction); isWrite {
			event, isEvent := write.GetObject().(*corev1.Event)
			return isEvent && event.InvolvedObject.Name == about && event.Reason == string(reason)
		}
		return false
	})
}

// WrittenAt returns the managed fields of an object that the API server last wrote at that time.
func WrittenAt(at time.Time) []metav1.ManagedFieldsEntry {
	return []metav1.ManagedFieldsEntry{{Time: &metav1.Time{Time: at.Truncate(time.Second)}}}
}

// Node returns a Node with its topology label.
func Node(name string) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{nodeKey: name}}}
}

// Heartbeat returns a node's Lease, which is good for 45s.
func Heartbeat(node string, report model.Report) *coordinationv1.Lease {
	encoded, _ := json.Marshal(report) // Plain values always encode.
	return &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: Namespace, Name: names.HeartbeatLease(Driver, node),
			Labels: map[string]string{names.DriverLabel: Driver}, Annotations: map[string]string{names.Report: string(encoded)},
		},
		Spec: coordinationv1.LeaseSpec{HolderIdentity: &node, LeaseDurationSeconds: new(int32(45))},
	}
}

// Class returns the driver's class, which binds late.
func Class(annotations map[string]string) *storagev1.StorageClass {
	return &storagev1.StorageClass{
		ObjectMeta:  metav1.ObjectMeta{Name: Driver, Annotations: annotations},
		Provisioner: Driver, VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	}
}

// Pending returns a claim that waits for a volume from a node.
func Pending(name, node string) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: Namespace, Name: name, UID: types.UID(name),
			Annotations: map[string]string{names.StorageProvisioner: Driver, names.SelectedNode: node},
		},
		Spec: corev1.PersistentVolumeClaimSpec{StorageClassName: new(Driver)},
	}
}

// Bound returns a claim and its PV, whose name and volume ID are the claim's name too.
func Bound(name, node string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	pvc := Pending(name, node)
	pvc.Spec.VolumeName, pvc.Status.Phase = name, corev1.ClaimBound
	return pvc, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID("pv-" + name), Annotations: map[string]string{names.ProvisionedBy: Driver}},
		Spec: corev1.PersistentVolumeSpec{
			StorageClassName: Driver, PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			ClaimRef: &corev1.ObjectReference{Namespace: Namespace, Name: name, UID: pvc.UID},
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: Driver, VolumeHandle: name, VolumeAttributes: map[string]string{names.ProvisionerIdentity: "1-1-" + Driver + "-" + node},
			}},
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
				MatchExpressions: []corev1.NodeSelectorRequirement{{Key: nodeKey, Operator: corev1.NodeSelectorOpIn, Values: []string{node}}},
			}}}},
		},
		Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeBound},
	}
}
