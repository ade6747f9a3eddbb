package volume

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

func (p *Planner) template(o Order, fs string, secrets map[secretKind]*corev1.SecretReference) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name:        p.nameFor(o),
			Labels:      map[string]string{names.RouteLabel: names.Route(p.node)},
			Annotations: p.annotations(secrets),
		},
		Spec: corev1.PersistentVolumeSpec{
			ClaimRef: &corev1.ObjectReference{
				APIVersion: "v1", Kind: "PersistentVolumeClaim",
				Namespace: o.Claim.Namespace, Name: o.Claim.Name, UID: o.Claim.UID, ResourceVersion: o.Claim.ResourceVersion,
			},
			StorageClassName:              o.Class.Name,
			AccessModes:                   o.Claim.Spec.AccessModes,
			VolumeMode:                    o.Claim.Spec.VolumeMode,
			MountOptions:                  o.Class.MountOptions,
			PersistentVolumeReclaimPolicy: ptr.Deref(o.Class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete),
			NodeAffinity:                  o.Pin.Affinity(),
			PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: p.source(o, fs, secrets)},
		},
	}
	if pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete {
		pv.Finalizers = []string{names.VolumeFinalizer}
	}
	if o.Attributes != nil {
		pv.Spec.VolumeAttributesClassName = &o.Attributes.Name
	}
	return pv
}

func (p *Planner) annotations(secrets map[secretKind]*corev1.SecretReference) map[string]string {
	// Empty values say that there is no secret, whatever the class says by then.
	deletion := ptr.Deref(secrets[provisionerSecret], corev1.SecretReference{})
	annotations := map[string]string{
		names.ProvisionedBy:           p.driver.Name,
		names.DeletionSecretName:      deletion.Name,
		names.DeletionSecretNamespace: deletion.Namespace,
	}
	if modify := secrets[controllerModifySecret]; modify != nil {
		annotations[names.ModifySecretName] = modify.Name
		annotations[names.ModifySecretNamespace] = modify.Namespace
	}
	return annotations
}

func (p *Planner) source(o Order, fs string, secrets map[secretKind]*corev1.SecretReference) *corev1.CSIPersistentVolumeSource {
	if isBlock(o.Claim.Spec.VolumeMode) {
		fs = ""
	}
	readOnly := slices.Equal(o.Claim.Spec.AccessModes, []corev1.PersistentVolumeAccessMode{corev1.ReadOnlyMany})
	return &corev1.CSIPersistentVolumeSource{
		Driver:                     p.driver.Name,
		FSType:                     fs,
		ReadOnly:                   readOnly && p.settings.PublishReadOnly,
		VolumeAttributes:           map[string]string{names.ProvisionerIdentity: p.identity},
		ControllerPublishSecretRef: secrets[controllerPublishSecret],
		NodeStageSecretRef:         secrets[nodeStageSecret],
		NodePublishSecretRef:       secrets[nodePublishSecret],
		ControllerExpandSecretRef:  secrets[controllerExpandSecret],
		NodeExpandSecretRef:        secrets[nodeExpandSecret],
	}
}

// PlanCopy plans this node's copy of an every-node volume. The PV admits every
// node that the class does, since its affinity cannot be widened later.
func (p *Planner) PlanCopy(o Order) (Plan, error) {
	plan, err := p.Plan(o)
	if err != nil {
		return Plan{}, err
	}
	if p.driver.Can.Topology {
		plan.Request.AccessibilityRequirements = topology.Requirement(p.driver.Segment, nil, true)
	}
	plan.PV.Labels[names.RouteLabel] = names.RouteToAll
	plan.PV.Annotations[names.EveryNode] = "true"
	keys := p.driver.Segment
	if model.ClassOf(o.Class.DeepCopy()).AffinityByClass {
		keys = nil
	}
	plan.PV.Spec.NodeAffinity = topology.AffinityForAll(keys, o.Class.AllowedTopologies, names.OurNodeLabel)
	return plan, nil
}

// Staged returns a claim's plan as that of the staging claim which asks for its volume in a move. The
// driver is given the claim's own volume name if sameName is set, as some drivers look PVs up by it.
func (p *Planner) Staged(plan Plan, staging *corev1.PersistentVolumeClaim, sameName bool) Plan {
	pv := plan.PV
	pv.Annotations[names.StandsFor] = pv.Name
	pv.Name = p.Name(staging.UID)
	pv.Spec.ClaimRef = model.ClaimRef(staging.Namespace, staging.Name, staging.UID)
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
	pv.Finalizers = []string{names.VolumeFinalizer}
	// A driver that does not tell its nodes apart might answer that name with the very volume that is to be moved.
	toldApart := pinOf(pv).Within(p.driver.Segment)
	if !sameName || !toldApart {
		plan.Request.Name = pv.Name
	}
	return plan
}

// Complete returns the plan's PV for the volume that the driver made on the
// node with this segment. An error means that the volume is not what was asked for.
func (p Plan) Complete(made *csi.Volume, here topology.Segment) (*corev1.PersistentVolume, error) {
	asked := p.Request.GetCapacityRange().GetRequiredBytes()
	size := made.GetCapacityBytes()
	switch {
	case size == 0:
		size = asked // The driver does not know.
	case size < asked:
		return nil, fmt.Errorf("the driver made a volume of %d bytes, but %d were asked for", size, asked)
	}
	if p.Request.GetVolumeContentSource() != nil && made.GetContentSource() == nil {
		return nil, errors.New("the driver made a volume without the requested content source")
	}

	pv := p.PV.DeepCopy()
	pv.Spec.Capacity = corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(size, resource.BinarySI)}
	pv.Spec.CSI.VolumeHandle = made.GetVolumeId()
	maps.Copy(pv.Spec.CSI.VolumeAttributes, made.GetVolumeContext())
	// A driver may echo its source's attributes, but this one says which node owns the volume.
	pv.Spec.CSI.VolumeAttributes[names.ProvisionerIdentity] = p.PV.Spec.CSI.VolumeAttributes[names.ProvisionerIdentity]
	if p.Request.GetAccessibilityRequirements() == nil || model.IsEveryNode(pv) {
		return pv, nil
	}
	accessible := made.GetAccessibleTopology()
	if topology.Excludes(topology.Affinity(accessible), here) {
		there := topology.Segment(accessible[0].GetSegments())
		return nil, fmt.Errorf("the driver made a volume for topology %s, but this node is in %s", there, here)
	}
	pv.Spec.NodeAffinity = pinned(accessible, pinOf(pv), here)
	return pv, nil
}

// RequestedIn returns request, which may be nil, or a copy for segment if it is for somewhere else.
func RequestedIn(request *csi.CreateVolumeRequest, segment topology.Segment) *csi.CreateVolumeRequest {
	requisite := request.GetAccessibilityRequirements().GetRequisite()
	if len(requisite) == 0 || slices.ContainsFunc(requisite, func(t *csi.Topology) bool { return segment.Within(t.GetSegments()) }) {
		return request
	}
	request = proto.CloneOf(request)
	request.AccessibilityRequirements = topology.Requirement(segment, nil, true)
	return request
}

// Rehomed returns a new PV like old, for the same volume on a node with this segment and these labels.
func Rehomed(old *corev1.PersistentVolume, node string, segment topology.Segment, nodeLabels map[string]string) *corev1.PersistentVolume {
	old = old.DeepCopy()
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: old.Name, Labels: old.Labels, Annotations: old.Annotations},
		Spec:       old.Spec,
	}
	metav1.SetMetaDataLabel(&pv.ObjectMeta, names.RouteLabel, names.Route(node))
	source := pv.Spec.CSI
	source.VolumeAttributes = labels.Merge(source.VolumeAttributes, labels.Set{names.ProvisionerIdentity: Identity(source.Driver, node)})
	if pv.Spec.NodeAffinity == nil {
		return pv
	}
	if _, byHostname := pinOf(pv)[corev1.LabelHostname]; byHostname || len(segment) == 0 {
		segment = segment.Over(map[string]string{corev1.LabelHostname: cmp.Or(nodeLabels[corev1.LabelHostname], node)})
	}
	pv.Spec.NodeAffinity = segment.Affinity()
	return pv
}
