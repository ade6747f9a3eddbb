// Package volume translates: a claim and its class become a CSI request, and
// the driver's reply becomes a PersistentVolume. The results match
// external-provisioner's, so that either can delete what the other made.
package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/accessmodes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedstoragev1 "k8s.io/client-go/kubernetes/typed/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// Settings are the flags that shape a request or a PV.
type Settings struct {
	NamePrefix string
	// NameUIDLength shortens the claim's UID in a volume's name, unless it is -1.
	NameUIDLength  int
	DefaultFSType  string
	StrictTopology bool
	// ExtraMetadata tells the driver the names of the claim and the PV.
	ExtraMetadata bool
	// PublishReadOnly marks ReadOnlyMany volumes as read-only.
	PublishReadOnly bool
	// AttributesClasses honours a claim's VolumeAttributesClass.
	AttributesClasses bool
}

// A Planner plans volumes for one driver on one node.
type Planner struct {
	// Pinner must be set before the first call of Order.
	Pinner *Pinner

	settings Settings
	driver   csiclient.Info
	node     string
	identity string
}

// NewPlanner returns the planner for driver on node.
func NewPlanner(settings Settings, driver csiclient.Info, node string) *Planner {
	return &Planner{settings: settings, driver: driver, node: node, identity: Identity(driver.Name, node)}
}

// Identity returns a value for the attribute that names a PV's creator.
func Identity(driver, node string) string {
	return fmt.Sprintf("%d-%d-%s-%s", time.Now().UnixMilli(), rand.IntN(10000), driver, node)
}

// A Plan is everything needed to make one volume and its PV, even after the
// claim and class are gone. It holds no secret's value.
type Plan struct {
	Request *csi.CreateVolumeRequest
	// Secret goes with the request, and with the volume's deletion.
	Secret *corev1.SecretReference
	// PV lacks what only the driver's reply can give, and its affinity is only the order's pin. See Complete.
	PV *corev1.PersistentVolume
}

// An Order is a claim with the objects that it refers to.
type Order struct {
	Claim *corev1.PersistentVolumeClaim
	Class *storagev1.StorageClass
	// Content and Attributes are nil unless the claim names them.
	Content    *csi.VolumeContentSource
	Attributes *storagev1.VolumeAttributesClass
	// Pin has the labels that keep the volume's pods on this node.
	// It is empty if that is left to the driver, or the volume is for every node.
	Pin topology.Segment
}

// nameFor returns the name of the order's PV, which a bound claim has already.
func (p *Planner) nameFor(o Order) string {
	return cmp.Or(o.Claim.Spec.VolumeName, p.Name(o.Claim.UID))
}

// Order starts the order for a claim, with its pin, and its VolumeAttributesClass if it names one.
func (p *Planner) Order(
	ctx context.Context, api typedstoragev1.VolumeAttributesClassesGetter, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass,
) (Order, error) {
	order := Order{Claim: claim, Class: class}
	var err error
	if !model.ClassOf(class.DeepCopy()).AffinityByDriver && !model.ClaimOf(claim).EveryNode {
		if order.Pin, err = p.Pinner.Pin(ctx); err != nil {
			return Order{}, err
		}
	}
	name := ptr.Deref(claim.Spec.VolumeAttributesClassName, "")
	if name == "" || !p.settings.AttributesClasses {
		return order, nil
	}
	if order.Attributes, err = api.VolumeAttributesClasses().Get(ctx, name, metav1.GetOptions{}); err != nil {
		return Order{}, fmt.Errorf("read VolumeAttributesClass %s: %w", name, err)
	}
	return order, nil
}

// Name returns the name of the volume and the PV for a claim.
func (p *Planner) Name(claim types.UID) string {
	uid := string(claim)
	if p.settings.NameUIDLength >= 0 {
		uid = strings.ReplaceAll(uid, "-", "")
		uid = uid[:min(len(uid), p.settings.NameUIDLength)]
	}
	return p.settings.NamePrefix + "-" + uid
}

// Plan plans the volume for an order. An error names what the user must change.
func (p *Planner) Plan(o Order) (Plan, error) {
	if err := p.check(o); err != nil {
		return Plan{}, err
	}
	fs, err := fsType(o.Class.Parameters)
	if err != nil {
		return Plan{}, err
	}
	fs = cmp.Or(fs, p.settings.DefaultFSType)
	request, err := p.request(o, fs)
	if err != nil {
		return Plan{}, err
	}
	secrets := map[secretKind]*corev1.SecretReference{}
	for _, kind := range secretKinds {
		if secrets[kind], err = kind.resolve(o.Class.Parameters, request.Name, o.Claim); err != nil {
			return Plan{}, err
		}
	}
	return Plan{Request: request, Secret: secrets[provisionerSecret], PV: p.template(o, fs, secrets)}, nil
}

func (p *Planner) check(o Order) error {
	can := p.driver.Can
	switch why := model.Unsupported(o.Claim); {
	case why != "":
		return errors.New(why)
	case can.Topology && len(p.driver.Segment) == 0:
		return errors.New("the driver has the VOLUME_ACCESSIBILITY_CONSTRAINTS capability, but NodeGetInfo reports no topology")
	case o.Content.GetVolume() != nil && !can.Clone:
		return errors.New("the driver cannot clone: it lacks the CLONE_VOLUME capability")
	case o.Content.GetSnapshot() != nil && !can.Restore:
		return errors.New("the driver cannot restore snapshots: it lacks the CREATE_DELETE_SNAPSHOT capability")
	case o.Attributes != nil && !can.Modify:
		return errors.New("the driver cannot apply a VolumeAttributesClass: it lacks the MODIFY_VOLUME capability")
	case o.Attributes != nil && o.Attributes.DriverName != p.driver.Name:
		return fmt.Errorf("VolumeAttributesClass %s is for driver %s, not %s", o.Attributes.Name, o.Attributes.DriverName, p.driver.Name)
	}
	return nil
}

func (p *Planner) request(o Order, fs string) (*csi.CreateVolumeRequest, error) {
	request := &csi.CreateVolumeRequest{
		Name:                p.nameFor(o),
		CapacityRange:       &csi.CapacityRange{RequiredBytes: o.Claim.Spec.Resources.Requests.Storage().Value()},
		VolumeContentSource: o.Content,
	}
	var err error
	if request.Parameters, err = driverParameters(o.Class.Parameters); err != nil {
		return nil, err
	}
	if p.settings.ExtraMetadata {
		maps.Copy(request.Parameters, Metadata(o.Claim, request.Name))
	}
	for _, mode := range o.Claim.Spec.AccessModes {
		capability, err := capabilityFor(p.driver.Can, o.Claim.Spec.VolumeMode, fs, o.Class.MountOptions, mode)
		if err != nil {
			return nil, err
		}
		request.VolumeCapabilities = append(request.VolumeCapabilities, capability)
	}
	if p.driver.Can.Topology {
		request.AccessibilityRequirements = topology.Requirement(p.driver.Segment, o.Class.AllowedTopologies, p.settings.StrictTopology)
	}
	if o.Attributes != nil {
		request.MutableParameters = o.Attributes.Parameters
	}
	return request, nil
}

// Metadata returns the parameters that tell a driver the names of a claim and its PV.
func Metadata(claim *corev1.PersistentVolumeClaim, pv string) map[string]string {
	return map[string]string{prefix + "pvc/name": claim.Name, prefix + "pvc/namespace": claim.Namespace, prefix + "pv/name": pv}
}

// Capability describes how an existing volume is used.
func Capability(can csiclient.Capabilities, pv *corev1.PersistentVolume) (*csi.VolumeCapability, error) {
	return capabilityFor(can, pv.Spec.VolumeMode, pv.Spec.CSI.FSType, pv.Spec.MountOptions, pv.Spec.AccessModes...)
}

func capabilityFor(
	can csiclient.Capabilities, volumeMode *corev1.PersistentVolumeMode, fs string, flags []string, modes ...corev1.PersistentVolumeAccessMode,
) (*csi.VolumeCapability, error) {
	mode, err := accessmodes.ToCSIAccessMode(modes, can.SingleNodeMultiWriter)
	if err != nil {
		return nil, err
	}
	capability := &csi.VolumeCapability{AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode}}
	if isBlock(volumeMode) {
		capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	} else {
		capability.AccessType = &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: fs, MountFlags: flags}}
	}
	return capability, nil
}

func isBlock(mode *corev1.PersistentVolumeMode) bool {
	return ptr.Deref(mode, "") == corev1.PersistentVolumeBlock
}
