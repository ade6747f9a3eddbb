package datasource

import (
	"slices"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotfake "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/fake"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func TestWhichSnapshotsMayDependOnAVolume(t *testing.T) {
	for name, c := range map[string]struct {
		driver, volume, label, noted string
		want                         int
	}{
		"one of the volume":              {driver: "d", volume: "id", label: "a", want: 1},
		"one of another volume":          {driver: "d", volume: "other", label: "a"},
		"one of that ID on another node": {driver: "d", volume: "id", label: "b"},
		"another driver's":               {driver: "other", volume: "id", label: "a"},
		"one that names no node":         {driver: "d", volume: "id", want: 1},
		"one that was imported":          {driver: "d", want: 1},
		"one that was noted here":        {driver: "d", noted: "a", want: 1},
		"one that was noted elsewhere":   {driver: "d", noted: "b"},
	} {
		content := &snapshotv1.VolumeSnapshotContent{}
		content.Name = "content"
		content.Annotations = map[string]string{names.SourceNode: c.noted}
		content.Spec.Driver = c.driver
		content.Spec.Source.VolumeHandle = &c.volume
		if c.label != "" {
			content.Labels = map[string]string{names.SnapshotNode: c.label}
		}
		sources := Client{Snapshots: snapshotfake.NewSimpleClientset(content).SnapshotV1()} //nolint:staticcheck // This client has no NewClientset.
		if got, err := sources.Dependents(t.Context(), &model.Volume{Driver: "d", Handle: "id"}, "a"); got != c.want || err != nil {
			t.Errorf("%s: got %d, %v", name, got, err)
		}
	}
}

func TestOnlyAClusterWithoutSnapshotsCountsAsHavingNone(t *testing.T) {
	for _, answer := range []error{apierrors.NewNotFound(schema.GroupResource{}, ""), apierrors.NewServiceUnavailable("away")} {
		api := snapshotfake.NewSimpleClientset() //nolint:staticcheck // This client has no NewClientset.
		api.PrependReactor("list", "*", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, answer })
		_, err := Client{Snapshots: api.SnapshotV1()}.Dependents(t.Context(), &model.Volume{}, "a")
		if (err == nil) != apierrors.IsNotFound(answer) {
			t.Errorf("%v gave %v", answer, err)
		}
	}
}

func TestWhichDataSuitsAClaim(t *testing.T) {
	target := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop"}}
	target.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("100")}
	claim := model.Source{Kind: model.FromClaim, Namespace: "shop"}
	snapshot := model.Source{Kind: model.FromSnapshot, Namespace: "shop"}
	block := new(corev1.PersistentVolumeBlock)
	for name, c := range map[string]struct {
		data     Data
		keepMode bool
		want     string
	}{
		"the same size":        {data: Data{Source: claim, driver: "d", bytes: 100}},
		"larger":               {data: Data{Source: claim, driver: "d", bytes: 101}, want: "more than"},
		"in another namespace": {data: Data{driver: "d"}, want: "another namespace"},
		"being deleted":        {data: Data{Source: claim, driver: "d", terminating: true}, want: "being deleted"},
		"another driver's":     {data: Data{Source: claim, driver: "other"}, want: "belongs to driver"},
		"a block claim":        {data: Data{Source: claim, driver: "d", mode: block}, want: "volume mode"},
		"a block snapshot":     {data: Data{Source: snapshot, driver: "d", mode: block}},
		"whose mode is kept":   {data: Data{Source: snapshot, driver: "d", mode: block}, keepMode: true, want: "not annotated"},
		"unless it allows any": {data: Data{Source: snapshot, driver: "d", mode: block, anyMode: true}, keepMode: true},
	} {
		err := c.data.Suits(target, "d", c.keepMode)
		if (err == nil) != (c.want == "") || (err != nil && !strings.Contains(err.Error(), c.want)) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}

func TestAClaimStaysProtectedUntilItIsDeletedAndNothingClonesIt(t *testing.T) {
	source := model.Source{Kind: model.FromClaim, Namespace: "shop", Name: "data"}
	for _, c := range []struct{ terminating, inUse, protected bool }{{false, false, true}, {true, true, true}, {true, false, false}} {
		pvc := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data"}}
		if c.terminating {
			pvc.DeletionTimestamp = new(metav1.Now())
		}
		sources := Client{Core: fake.NewSimpleClientset(pvc).CoreV1()}
		if err := sources.Protect(t.Context(), source); err != nil {
			t.Fatal(err)
		}
		sweeper := &Sweeper{SweeperOptions: SweeperOptions{Client: sources, InUse: func(model.Source) bool { return c.inUse }}}
		if _, err := sweeper.sync(t.Context(), source); err != nil {
			t.Fatal(err)
		}
		pvc, err := sources.Core.PersistentVolumeClaims("shop").Get(t.Context(), "data", metav1.GetOptions{})
		if err != nil || slices.Contains(pvc.Finalizers, names.CloneFinalizer) != c.protected {
			t.Errorf("%+v: its finalizers are %v; %v", c, pvc.Finalizers, err)
		}
	}
}
