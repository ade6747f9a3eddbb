// Package datasource finds the data that a clone or a restore copies, and keeps it
// from being deleted meanwhile.
package datasource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// A Client reads and protects sources. Every read is live.
type Client struct {
	Core      typedcorev1.CoreV1Interface
	Snapshots snapshotclient.SnapshotV1Interface
}

// Data is a source that is ready to be copied.
type Data struct {
	model.Source
	Content *csi.VolumeContentSource
	// Snapshot is set for a source that is a snapshot.
	Snapshot *model.Content
	// PV is the volume to copy, or the one that an unlabelled snapshot was taken of. Package owner says where that is.
	PV *model.Volume

	driver      string
	bytes       int64
	mode        *corev1.PersistentVolumeMode
	anyMode     bool
	terminating bool
}

// Where returns the node that the data can be copied on, or "" for any. held is the
// owner of its PV, if it has one. A volume that no node holds waits for its creator.
func (d Data) Where(held func(*model.Volume) (owner.Owner, error)) (string, error) {
	switch {
	case d.Snapshot != nil && d.Snapshot.Node != "":
		return d.Snapshot.Node, nil
	case d.PV == nil || d.PV.EveryNode:
		return "", nil
	}
	o, err := held(d.PV)
	return cmp.Or(o.Node, d.PV.Creator), err
}

// Find looks a source up. An error says why it cannot be copied now.
func (c Client) Find(ctx context.Context, s model.Source) (Data, error) {
	find := c.findSnapshot
	if s.Kind == model.FromClaim {
		find = c.findClaim
	}
	data, err := find(ctx, s)
	if err != nil {
		return Data{}, fmt.Errorf("source %s: %w", s, err)
	}
	data.Source = s
	return data, nil
}

func (c Client) findClaim(ctx context.Context, s model.Source) (Data, error) {
	pvc, err := c.Core.PersistentVolumeClaims(s.Namespace).Get(ctx, s.Name, metav1.GetOptions{})
	if err != nil {
		return Data{}, err
	}
	if pvc.Status.Phase != corev1.ClaimBound {
		return Data{}, errors.New("it is not bound")
	}
	pv, err := c.Core.PersistentVolumes().Get(ctx, pvc.Spec.VolumeName, metav1.GetOptions{})
	switch {
	case err != nil:
		return Data{}, err
	case pv.Spec.CSI == nil:
		return Data{}, fmt.Errorf("its PV %s is not a CSI volume", pv.Name)
	case pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != pvc.UID:
		return Data{}, fmt.Errorf("its PV %s is not bound to it", pv.Name)
	}
	return Data{
		Content: &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: pv.Spec.CSI.VolumeHandle},
		}},
		PV:          model.VolumeOf(pv),
		driver:      pv.Spec.CSI.Driver,
		bytes:       model.Bytes(pvc.Spec.Resources.Requests.Storage()),
		mode:        new(modeOf(pv.Spec.VolumeMode)),
		terminating: pvc.DeletionTimestamp != nil,
	}, nil
}

func (c Client) findSnapshot(ctx context.Context, s model.Source) (Data, error) {
	snapshot, err := c.Snapshots.VolumeSnapshots(s.Namespace).Get(ctx, s.Name, metav1.GetOptions{})
	if err != nil {
		return Data{}, err
	}
	status := ptr.Deref(snapshot.Status, snapshotv1.VolumeSnapshotStatus{})
	if status.BoundVolumeSnapshotContentName == nil || !ptr.Deref(status.ReadyToUse, false) {
		return Data{}, errors.New("it is not ready to use")
	}
	content, err := c.Snapshots.VolumeSnapshotContents().Get(ctx, *status.BoundVolumeSnapshotContentName, metav1.GetOptions{})
	if err != nil {
		return Data{}, err
	}
	if ref := content.Spec.VolumeSnapshotRef; ref.UID != snapshot.UID || ref.Namespace != s.Namespace || ref.Name != s.Name {
		return Data{}, fmt.Errorf("its content %s is bound to another snapshot", content.Name)
	}
	if content.Status == nil || content.Status.SnapshotHandle == nil {
		return Data{}, fmt.Errorf("its content %s has no snapshot handle", content.Name)
	}
	anyMode, _ := strconv.ParseBool(content.Annotations[names.AllowModeChange]) // Anything unclear allows nothing.
	data := Data{
		Content: &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: *content.Status.SnapshotHandle},
		}},
		Snapshot: model.ContentOf(content),
		driver:   content.Spec.Driver,
		mode:     content.Spec.SourceVolumeMode,
		anyMode:  anyMode,
		// A snapshot that is held for restores stays usable, so that they can finish.
		terminating: snapshot.DeletionTimestamp != nil && !slices.Contains(snapshot.Finalizers, names.SnapshotFinalizer),
	}
	if status.RestoreSize != nil {
		data.bytes = status.RestoreSize.Value()
	}
	if data.Snapshot.Node == "" {
		data.PV, err = c.volumeOf(ctx, snapshot, data.Snapshot)
	}
	return data, err
}

// volumeOf returns the PV that a snapshot was taken of, or nil if its claim no longer has that.
func (c Client) volumeOf(ctx context.Context, snapshot *snapshotv1.VolumeSnapshot, content *model.Content) (*model.Volume, error) {
	name := ptr.Deref(snapshot.Spec.Source.PersistentVolumeClaimName, "")
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return nil, nil
	}
	live := client.Live{API: c.Core}
	claim, err := live.Claim(ctx, model.ClaimRef(snapshot.Namespace, name, ""))
	if claim == nil || claim.Volume == "" {
		return nil, err
	}
	pv, err := live.PV(ctx, claim.Volume)
	if pv == nil || model.VolumeOf(pv).Handle != content.VolumeHandle {
		return nil, err
	}
	return model.VolumeOf(pv), nil
}

// VolumeOf returns the PV that a content was taken of, by its snapshot's claim. It returns nil if that does not tell.
func (c Client) VolumeOf(ctx context.Context, content *model.Content) (*model.Volume, error) {
	ref := content.Subject()
	if content.VolumeHandle == "" {
		return nil, nil
	}
	snapshot, err := c.Snapshots.VolumeSnapshots(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	if err != nil || snapshot.UID != ref.UID {
		return nil, client.Failure(err, "read snapshot "+ref.Namespace+"/"+ref.Name)
	}
	return c.volumeOf(ctx, snapshot, content)
}

// Suits returns why the data cannot fill target, a claim on driver, or nil.
// keepMode forbids restoring a snapshot to another volume mode unless its content allows it.
func (d Data) Suits(target *corev1.PersistentVolumeClaim, driver string, keepMode bool) error {
	asked := model.Bytes(target.Spec.Resources.Requests.Storage())
	mode := modeOf(target.Spec.VolumeMode)
	changesMode := d.mode != nil && *d.mode != mode
	switch {
	case d.Namespace != target.Namespace:
		return fmt.Errorf("source %s is in another namespace, and CrossNamespaceVolumeDataSource is not supported", d.Source)
	case d.terminating:
		return fmt.Errorf("source %s is being deleted", d.Source)
	case d.driver != driver:
		return fmt.Errorf("source %s belongs to driver %s, not %s", d.Source, d.driver, driver)
	case d.bytes > asked:
		return fmt.Errorf("source %s has %s, more than the %s asked for", d.Source, model.Size(d.bytes), model.Size(asked))
	case changesMode && d.Kind == model.FromClaim:
		return fmt.Errorf("source %s has volume mode %s, not %s", d.Source, *d.mode, mode)
	case changesMode && keepMode && !d.anyMode:
		return fmt.Errorf("source %s has volume mode %s, not %s, and its content is not annotated %s=true",
			d.Source, *d.mode, mode, names.AllowModeChange)
	}
	return nil
}

func modeOf(mode *corev1.PersistentVolumeMode) corev1.PersistentVolumeMode {
	return ptr.Deref(mode, corev1.PersistentVolumeFilesystem)
}
