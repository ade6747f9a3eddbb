package move

import (
	"cmp"
	"context"
	"errors"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// reservedKey is where the chart's policy looks for the names of the PVs that no sidecar may create.
const reservedKey = "reserved"

// prepare marks the PVs as this try's, and gets each a claim in our namespace for its old volume and one for its new.
func (r *run) prepare(ctx context.Context) (v1alpha1.Phase, error) {
	if err := r.each(func(p part) error { return r.lock(ctx, p) }); err != nil {
		return "", err
	}
	if err := r.each(func(p part) error { return r.stage(ctx, p) }); err != nil {
		return "", err
	}
	if err := r.reserveNames(ctx); err != nil {
		return "", err
	}
	return v1alpha1.Copying, r.copier.Prepare(ctx, r.job())
}

// lock keeps two moves from one volume, even under two coordinators. Another move's mark has made the PV foreign.
func (r *run) lock(ctx context.Context, p part) error {
	if p.Original == nil || r.holds(p.pv) {
		return nil
	}
	metav1.SetMetaDataAnnotation(&p.pv.ObjectMeta, names.MovedBy, r.try().Name)
	return client.UpdatePV(ctx, r.pvs, p.pv)
}

func (r *run) reservationName() string { return r.try().Name + "-reserved" }

// reserveNames covers the moments in which a claim's PV does not exist.
func (r *run) reserveNames(ctx context.Context) error {
	var pvs []string
	for _, p := range r.parts {
		if p.Original != nil {
			pvs = append(pvs, p.Original.Name)
		}
	}
	reservation := &corev1.ConfigMap{ObjectMeta: r.job().Owned(r.reservationName()), Data: map[string]string{reservedKey: strings.Join(pvs, " ")}}
	reservation.Labels[names.DriverLabel] = r.driver
	return client.Create(ctx, r.configMaps, reservation)
}

func (r *run) stage(ctx context.Context, p part) error {
	source, err := r.stageSource(ctx, p)
	if err != nil {
		return err
	}
	size := p.Bytes
	if p.Block {
		size = max(size, model.Bytes(source.Spec.Capacity.Storage()))
	}
	claim := r.stagingClaim(p.targetName(), p, size, cmp.Or(p.Original, source).Spec.VolumeAttributesClassName)
	target, err := r.staged(ctx, askFor(claim, p, r.status.To, false))
	if err != nil {
		return err
	}
	switch made := model.Bytes(target.Spec.Capacity.Storage()); {
	case target.Spec.NodeAffinity == nil || equality.Semantic.DeepEqual(target.Spec.NodeAffinity, source.Spec.NodeAffinity):
		return undo(v1alpha1.Failed, "the driver does not confine the new volume to node %s", r.status.To)
	case made < size:
		return undo(v1alpha1.Failed, "the driver made a volume of %s, and not of %s", model.Size(made), model.Size(size))
	}
	p.Target = target.Name
	return nil
}

// stageSource returns the PV through which movers read the data.
func (r *run) stageSource(ctx context.Context, p part) (*corev1.PersistentVolume, error) {
	if p.Original == nil {
		return r.stageClone(ctx, p)
	}
	source, err := client.Get(ctx, r.pvs, p.sourceName())
	if source == nil && err == nil {
		err = client.Create(ctx, r.pvs, r.sourcePV(p))
	}
	if err != nil {
		return nil, err
	}
	// A claim that the PV controller sees before its PV waits 15s for the next look.
	if source == nil || source.Status.Phase == "" || source.Status.Phase == corev1.VolumePending {
		return nil, waitFor("PV %s to be available", p.sourceName())
	}
	if source.Status.Phase == corev1.VolumeReleased {
		return nil, undo(v1alpha1.Failed, "claim %s was deleted", cache.Key(r.namespace, p.sourceName()))
	}
	claim := r.stagingClaim(p.sourceName(), p, model.Bytes(p.Original.Spec.Capacity.Storage()), nil)
	claim.Spec.VolumeName = p.sourceName()
	return r.staged(ctx, claim)
}

// stageClone has a clone or restore made on the node of its source, which may itself move meanwhile.
func (r *run) stageClone(ctx context.Context, p part) (*corev1.PersistentVolume, error) {
	claim := r.stagingClaim(p.sourceName(), p, p.Bytes, p.claim.Spec.VolumeAttributesClassName)
	pv, err := r.staged(ctx, askFor(claim, p, p.From, true))
	if !errors.As(err, new(waiting)) {
		return pv, err
	}
	if node := r.SourceNode(ctx, model.ClaimOf(p.claim)); node != "" && node != p.From {
		return nil, r.retry("the source has moved to node %s", node)
	}
	return nil, err
}

// staged creates a staging claim, and returns its PV once it is bound.
func (r *run) staged(ctx context.Context, want *corev1.PersistentVolumeClaim) (*corev1.PersistentVolume, error) {
	node, what := want.Annotations[names.SelectedNode], "claim "+cache.Key(r.namespace, want.Name)
	claim, err := client.Get(ctx, r.staging, want.Name)
	if claim == nil && err == nil {
		claim, err = want, client.Create(ctx, r.staging, want)
	}
	switch {
	case err != nil:
		return nil, err
	case claim.Annotations[names.SelectedNode] != node:
		return nil, r.elsewhere("node %s could not make a volume; see the events of %s", node, what)
	case claim.Status.Phase != corev1.ClaimBound:
		return nil, waitFor("%s to be bound", what)
	}
	pv, err := client.Get(ctx, r.pvs, claim.Spec.VolumeName)
	switch {
	case err != nil:
		return nil, err
	case pv == nil:
		return nil, undo(v1alpha1.Failed, "the PV of %s was deleted", what)
	case model.VolumeOf(pv).StandsFor() == "" || (node != "" && model.VolumeOf(pv).Creator != node):
		return nil, undo(v1alpha1.Failed, "%s was bound to PV %s, which was not made for it", what, pv.Name)
	}
	return pv, nil
}

// elsewhere is retry for a fault of the target's, which only a move that may choose another can get around.
func (r *run) elsewhere(format string, args ...any) error {
	if Target(r.move) != "" {
		return undo(v1alpha1.Failed, format, args...)
	}
	return r.retry(format, args...)
}

// sourcePV is a second PV for a claim's volume. A pod can mount only claims of its own namespace.
// After the move, this PV is what has the old volume deleted.
func (r *run) sourcePV(p part) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name:        p.sourceName(),
			Labels:      map[string]string{names.RouteLabel: names.Route(p.From)},
			Annotations: withOwn(nil, p.Original.Annotations, names.ProvisionedBy, names.DeletionSecretName, names.DeletionSecretNamespace),
		},
		Spec: *p.Original.Spec.DeepCopy(),
	}
	pv.Annotations[names.MovedBy] = r.try().Name
	pv.Annotations[names.StandsFor] = p.Original.Name
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: r.namespace, Name: p.sourceName()}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	pv.Spec.VolumeAttributesClassName = nil
	pv.Spec.StorageClassName = model.ClaimOf(p.claim).Class
	return pv
}

func (r *run) stagingClaim(name string, p part, bytes int64, attributes *string) *corev1.PersistentVolumeClaim {
	size := corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(bytes, resource.BinarySI)}
	return &corev1.PersistentVolumeClaim{ObjectMeta: r.job().Owned(name), Spec: corev1.PersistentVolumeClaimSpec{
		StorageClassName: new(model.ClaimOf(p.claim).Class), AccessModes: p.claim.Spec.AccessModes, VolumeMode: p.claim.Spec.VolumeMode,
		Resources: corev1.VolumeResourceRequirements{Requests: size}, VolumeAttributesClassName: attributes,
	}}
}

// askFor has a staging claim ask a node for a new volume.
func askFor(claim *corev1.PersistentVolumeClaim, p part, node string, filled bool) *corev1.PersistentVolumeClaim {
	order := model.Staging{Namespace: p.Claim.Namespace, Name: p.Claim.Name, UID: p.Claim.UID, Filled: filled}
	claim.Annotations = map[string]string{names.SelectedNode: node, names.Staging: string(client.Patch(order))}
	return claim
}
