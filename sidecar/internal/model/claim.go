// Package model holds the few facts about each API object that decisions rest
// on. The coordinator keeps one value per object in the cluster, so they are small.
package model

import (
	"cmp"
	"fmt"
	"iter"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"
	"unique"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Claim is a PersistentVolumeClaim.
type Claim struct {
	Namespace, Name string
	UID             types.UID
	ResourceVersion string

	Class string
	// Provisioner is the driver that Kubernetes has asked for a volume, once it has.
	Provisioner string
	// Bytes is what the claim asks for, and Capacity what its status says that it has.
	Bytes, Capacity int64
	// Volume is the PV that the claim is bound to, or asks for by name.
	Volume string
	// Selected is the node that is to make the volume. It is the truth, and Route a hint.
	Selected, Route string

	// Owner and Group tie Immediate claims together.
	Owner types.UID
	Group string
	// HelperOf is the claim that a populator fills through this one, if any.
	HelperOf types.UID
	// FailedOn are the nodes that kept failing to make the volume.
	FailedOn []string
	// Unsupported says why no node could ever make the volume, or is empty.
	Unsupported string
	// Gang names the claims, this one included, that get their PVs all or not at all.
	Gang   []string
	Source *Source
	// Problems are the annotations that make no sense.
	Problems []string

	// Written is when a pending claim was last written to, in Unix seconds by the API server's clock.
	Written int64
	// Created is in Unix seconds too.
	Created int64

	// Bound is the claim's phase.
	Bound bool
	// Replica says that the claim looks like one of a StatefulSet's.
	Replica bool
	// BlankSelection is a selected-node annotation with no value, which keeps a pod off every node.
	BlankSelection bool
	// Scheduled says that a scheduler has written to the pending claim, so a pod mounts it or did.
	Scheduled bool
	// EveryNode asks for a volume on each node. Unclear is an attempt to say so that cannot be read.
	EveryNode, Unclear bool
	// Populated claims get their volume from a populator, not from us.
	Populated   bool
	Terminating bool
	// Ephemeral claims are deleted with their pod.
	Ephemeral bool
	// Afresh claims want a new volume, whatever old ones there are.
	Afresh bool
	// Replacing says that the claim's PV is being made again, and so may be missing or name another claim.
	Replacing bool
	// Needs is what a bound claim waits for its node to do.
	Needs Operations
	// ModifyBegun says that some controller has taken up the change of the claim's attributes.
	ModifyBegun bool
	// Protected claims carry the finalizer of a clone's source, and Snapshotting ones that of a snapshot that is being taken.
	Protected, Snapshotting bool

	move   *Move
	change *Change
}

// ClaimOf reads a claim.
func ClaimOf(pvc *corev1.PersistentVolumeClaim) *Claim {
	s := readSettings(pvc.Annotations, names.Group, names.EveryNode, names.Gang, names.MoveTo, names.StartAfresh)
	everyNode, understood := s.choice(names.EveryNode, "true", "false")
	selected, hasSelection := pvc.Annotations[names.SelectedNode]
	asked := pvc.Spec.Resources.Requests.Storage()
	c := &Claim{
		Namespace:       intern(pvc.Namespace),
		Name:            pvc.Name,
		UID:             pvc.UID,
		ResourceVersion: pvc.ResourceVersion,
		Class:           intern(storagehelpers.GetPersistentVolumeClaimClass(pvc)),
		Provisioner:     intern(cmp.Or(pvc.Annotations[names.StorageProvisioner], pvc.Annotations[names.BetaStorageProvisioner])),
		Bytes:           Bytes(asked),
		Capacity:        Bytes(pvc.Status.Capacity.Storage()),
		Created:         pvc.CreationTimestamp.Unix(),
		Bound:           pvc.Status.Phase == corev1.ClaimBound,
		Volume:          pvc.Spec.VolumeName,
		Selected:        intern(selected),
		Route:           intern(pvc.Labels[names.RouteLabel]),
		Owner:           tyingOwner(pvc),
		Group:           s.text(names.Group),
		BlankSelection:  hasSelection && selected == "",
		EveryNode:       everyNode,
		Unclear:         !understood,
		Terminating:     pvc.DeletionTimestamp != nil,
		Ephemeral:       ptr.Deref(metav1.GetControllerOfNoCopy(pvc), metav1.OwnerReference{}).Kind == "Pod",
		Replacing:       pvc.Annotations[names.Replacing] != "",
		Needs:           needsOf(pvc),
		ModifyBegun:     pvc.Status.ModifyVolumeStatus != nil,
		Snapshotting:    slices.Contains(pvc.Finalizers, names.SnapshotSourceFinalizer),
		move:            moveOf(s.text(names.MoveTo), pvc.Annotations[names.MoveStatus]),
		Protected:       slices.Contains(pvc.Finalizers, names.CloneFinalizer),
	}
	if c.Needs != 0 {
		c.change = changeOf(pvc)
	}
	c.Afresh, _ = s.choice(names.StartAfresh, "true", "false")
	s.checkLabels(pvc.Labels, names.RouteLabel)
	c.Problems = s.problems
	c.HelperOf = helperOf(pvc)
	if c.Volume == "" {
		c.readUnbound(pvc)
	}
	return c
}

// readUnbound reads what matters only until a claim has its volume.
func (c *Claim) readUnbound(pvc *corev1.PersistentVolumeClaim) {
	c.Source, c.Populated = sourceOf(pvc)
	c.Unsupported = Unsupported(pvc)
	c.FailedOn = firstOf(strings.FieldsSeq(pvc.Annotations[names.FailedOn]), maxFailedOn)
	c.Written = LastWrite(pvc).Unix()
	c.Replica = len(pvc.Labels) > 0 && ordinal.MatchString(pvc.Name)
	c.Scheduled = slices.ContainsFunc(pvc.ManagedFields, func(f metav1.ManagedFieldsEntry) bool {
		return strings.Contains(f.Manager, "scheduler")
	})
	if gang := pvc.Annotations[names.Gang]; gang != "" {
		c.Gang = firstOf(strings.SplitSeq(gang, ","), MaxGang)
	}
}

// Anyone who can write a claim can write our annotations on it, so only this much of each is read.
const (
	// MaxGang is the most claims that a gang can have.
	MaxGang     = 256
	maxFailedOn = 16
)

func firstOf(words iter.Seq[string], limit int) (first []string) {
	for word := range words {
		first = append(first, word)
		if len(first) == limit {
			break
		}
	}
	return first
}

var ordinal = regexp.MustCompile(`-[0-9]+$`)

// Bytes returns a size. One that an int64 cannot hold, which the API server
// accepts, comes out as the largest.
func Bytes(size *resource.Quantity) int64 {
	if size.CmpInt64(math.MaxInt64) >= 0 {
		return math.MaxInt64
	}
	return size.Value()
}

// Unsupported says what keeps every node from making a claim's volume, or returns "".
// It is about fields that cannot be changed while the claim is pending.
func Unsupported(pvc *corev1.PersistentVolumeClaim) string {
	source, populated := sourceOf(pvc)
	switch asked := pvc.Spec.Resources.Requests.Storage(); {
	case populated:
	case pvc.Spec.Selector != nil:
		return "a claim with a selector cannot be provisioned; create it again without spec.selector"
	case Bytes(asked) == math.MaxInt64:
		return fmt.Sprintf("the request of %s is too large, as CSI sizes end below 8Ei; create the claim again with a smaller one", asked)
	case source != nil && source.Namespace != pvc.Namespace:
		return fmt.Sprintf("source %s is in another namespace, and CrossNamespaceVolumeDataSource is not supported; create the claim again there", source)
	case source != nil && len(validation.IsDNS1123Subdomain(source.Name)) > 0:
		return fmt.Sprintf("%.64q cannot be the name of a %s; create the claim again with another data source", source.Name, source.Kind)
	}
	return ""
}

// helperOf recognises the claim that a populator makes for its target: either the
// target owns it or, as lib-volume-populator has it, it is named after the target's UID.
func helperOf(pvc *corev1.PersistentVolumeClaim) types.UID {
	for _, owner := range pvc.OwnerReferences {
		if owner.Kind == string(FromClaim) {
			return owner.UID
		}
	}
	if uid, named := strings.CutPrefix(pvc.Name, "prime-"); named {
		return types.UID(uid)
	}
	return ""
}

// tyingOwner returns the claim's controller, unless that is a StatefulSet: it
// owns the claims of all its replicas, which belong on different nodes.
func tyingOwner(pvc *corev1.PersistentVolumeClaim) types.UID {
	if owner := metav1.GetControllerOfNoCopy(pvc); owner != nil && owner.Kind != "StatefulSet" {
		return owner.UID
	}
	return ""
}

func needsOf(pvc *corev1.PersistentVolumeClaim) (needs Operations) {
	if pvc.Status.Phase == corev1.ClaimBound && pvc.Spec.Resources.Requests.Storage().Cmp(*pvc.Status.Capacity.Storage()) > 0 {
		needs |= Resize
	}
	if pvc.Status.Phase == corev1.ClaimBound && needsModify(pvc) {
		needs |= Modify
	}
	return needs
}

func needsModify(pvc *corev1.PersistentVolumeClaim) bool {
	status := pvc.Status.ModifyVolumeStatus
	if wanted := ptr.Deref(pvc.Spec.VolumeAttributesClassName, ""); wanted != "" {
		return status != nil || wanted != ptr.Deref(pvc.Status.CurrentVolumeAttributesClassName, "")
	}
	if status == nil {
		return false
	}
	// A change that was called off leaves its last status behind.
	modifying := slices.ContainsFunc(pvc.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return c.Type == corev1.PersistentVolumeClaimVolumeModifyingVolume
	})
	return modifying || status.Status == corev1.PersistentVolumeClaimModifyVolumeInProgress
}

// NeedsResize reports whether the claim is bound, and asks for more than it has.
func (c *Claim) NeedsResize() bool { return c.Needs.Overlaps(Resize) }

// Key returns the claim's "namespace/name".
func (c *Claim) Key() string { return key(c.Namespace, c.Name) }

// Subject returns the claim as the subject of an event.
func (c *Claim) Subject() *corev1.ObjectReference { return ClaimRef(c.Namespace, c.Name, c.UID) }

// Pending reports whether the claim still wants a volume.
func (c *Claim) Pending() bool { return c.Volume == "" && !c.Terminating }

// StillPendingAs reports whether current, which may be nil, is a version of the same claim that wants a volume.
func (c *Claim) StillPendingAs(current *Claim) bool {
	return current != nil && current.UID == c.UID && current.Pending()
}

// Ordinary reports whether the claim is to get one volume on one node from us.
func (c *Claim) Ordinary() bool { return !c.EveryNode && !c.Unclear && !c.Populated }

// Awaits reports whether the claim waits for an ordinary volume from driver.
func (c *Claim) Awaits(driver string) bool {
	return c.Provisioner == driver && c.Pending() && c.Ordinary()
}

// CopiesFrom names the source that the claim is waiting to copy, or is empty.
func (c *Claim) CopiesFrom() string {
	if c.Source == nil || !c.Pending() {
		return ""
	}
	return c.Source.String()
}

// A SourceKind is a kind of object that a volume can be filled from.
type SourceKind string

// The sources that CSI knows.
const (
	FromClaim    SourceKind = "PersistentVolumeClaim"
	FromSnapshot SourceKind = "VolumeSnapshot"
)

// A Source is what a clone or restore copies.
type Source struct {
	Kind      SourceKind `json:"kind"`
	Namespace string     `json:"namespace"`
	Name      string     `json:"name"`
}

func (s Source) String() string { return string(s.Kind) + " " + key(s.Namespace, s.Name) }

func sourceOf(pvc *corev1.PersistentVolumeClaim) (source *Source, populated bool) {
	ref := pvc.Spec.DataSourceRef
	if legacy := pvc.Spec.DataSource; ref == nil && legacy != nil {
		ref = &corev1.TypedObjectReference{APIGroup: legacy.APIGroup, Kind: legacy.Kind, Name: legacy.Name}
	}
	if ref == nil {
		return nil, false
	}
	kind, group := SourceKind(ref.Kind), ptr.Deref(ref.APIGroup, "")
	clone := kind == FromClaim && group == ""
	restore := kind == FromSnapshot && group == "snapshot.storage.k8s.io"
	if clone || restore {
		return &Source{Kind: kind, Namespace: cmp.Or(ptr.Deref(ref.Namespace, ""), pvc.Namespace), Name: ref.Name}, false
	}
	return nil, true
}

// intern lets the many objects that repeat a string share it.
func intern(s string) string { return unique.Make(s).Value() }

// Operations is a set of things that a bound claim can need from its volume's node, and that
// a node can serve. The coordinator routes a bound claim to its node if the two sets overlap.
// Heartbeats carry it as a number, so a bit never changes its meaning.
type Operations uint

const (
	// Resize is needed by a claim that asks for more than it has.
	Resize Operations = 1 << iota
	// Modify is needed by a claim whose VolumeAttributesClass has changed.
	Modify
)

// Overlaps reports whether the sets have an operation in common.
func (o Operations) Overlaps(other Operations) bool { return o&other != 0 }

// ClaimRef refers to a PersistentVolumeClaim.
func ClaimRef(namespace, name string, uid types.UID) *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: namespace, Name: name, UID: uid}
}

func key(namespace, name string) string { return namespace + "/" + name }

// LastWrite returns the time that the API server noted for the latest write of an object, or zero.
func LastWrite(object metav1.Object) (last time.Time) {
	for _, entry := range object.GetManagedFields() {
		if entry.Time != nil && entry.Time.After(last) {
			last = entry.Time.Time
		}
	}
	return last
}
