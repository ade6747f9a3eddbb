package model

import (
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Content is a VolumeSnapshotContent.
type Content struct {
	Name            string
	ResourceVersion string
	Driver          string
	// Node is the label that brings it to one node's csi-snapshotter. Class is the StorageClass of its volume, once that is noted.
	Node, Class string
	// NotedNode is the node that its annotation names.
	NotedNode string
	// VolumeHandle is empty for a snapshot that was imported, and SnapshotHandle until the driver has taken it.
	VolumeHandle, SnapshotHandle string
	Finalizers                   []string

	snapshotNamespace, snapshotName string
	snapshotUID                     types.UID

	// Answered says that a csi-snapshotter has been at work on it.
	Answered    bool
	Terminating bool
}

// ContentOf reads a VolumeSnapshotContent.
func ContentOf(content *snapshotv1.VolumeSnapshotContent) *Content {
	_, beingCreated := content.Annotations[names.SnapshotBeingCreated]
	ref := content.Spec.VolumeSnapshotRef
	status := ptr.Deref(content.Status, snapshotv1.VolumeSnapshotContentStatus{})
	return &Content{
		Name:              content.Name,
		ResourceVersion:   content.ResourceVersion,
		Driver:            intern(content.Spec.Driver),
		Node:              intern(content.Labels[names.SnapshotNode]),
		Class:             intern(content.Annotations[names.SourceClass]),
		NotedNode:         intern(content.Annotations[names.SourceNode]),
		VolumeHandle:      ptr.Deref(content.Spec.Source.VolumeHandle, ""),
		SnapshotHandle:    ptr.Deref(status.SnapshotHandle, ptr.Deref(content.Spec.Source.SnapshotHandle, "")),
		Finalizers:        content.Finalizers,
		snapshotNamespace: intern(ref.Namespace),
		snapshotName:      ref.Name,
		snapshotUID:       ref.UID,
		Answered:          content.Status != nil || beingCreated,
		Terminating:       content.DeletionTimestamp != nil,
	}
}

// Subject returns the content's VolumeSnapshot, which is where its owner looks for events.
func (c *Content) Subject() *corev1.ObjectReference {
	return &corev1.ObjectReference{
		APIVersion: snapshotv1.SchemeGroupVersion.String(),
		Kind:       string(FromSnapshot),
		Namespace:  c.snapshotNamespace,
		Name:       c.snapshotName,
		UID:        c.snapshotUID,
	}
}

// AwaitsDeletion reports whether the content has been deleted, and is held until its node has deleted the snapshot.
func (c *Content) AwaitsDeletion() bool {
	return c.Terminating && slices.Contains(c.Finalizers, names.ContentFinalizer)
}
