package move

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Where a mover finds its volume and its key.
const (
	volumePath = "/data"
	keyDir     = "/key"
)

// owned is the metadata of an object that goes with the record, even if a write of it arrives after the move has ended.
func (r *run) owned(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Name: name, Labels: map[string]string{names.MovedBy: r.Name()},
		OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: r.Name(), UID: r.object.UID, Controller: new(true)}},
	}
}

// sourcePV is a second PV for a claim's volume. It lets our pods mount that, and has it deleted after the move.
func (r *run) sourcePV(p part) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name:        p.sourceName(),
			Labels:      map[string]string{names.RouteLabel: names.Route(p.From)},
			Annotations: map[string]string{names.MovedBy: r.Name(), names.StandsFor: p.Original.Name},
		},
		Spec: *p.Original.Spec.DeepCopy(),
	}
	for _, key := range []string{names.ProvisionedBy, names.DeletionSecretName, names.DeletionSecretNamespace} {
		if value, set := p.Original.Annotations[key]; set {
			pv.Annotations[key] = value
		}
	}
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: r.Namespace, Name: p.sourceName()}
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.VolumeAttributesClassName = corev1.PersistentVolumeReclaimRetain, nil
	pv.Spec.StorageClassName = model.ClaimOf(p.claim).Class
	return pv
}

func (r *run) stagingClaim(name string, p part, size corev1.ResourceList, attributes *string) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{ObjectMeta: r.owned(name), Spec: corev1.PersistentVolumeClaimSpec{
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

// moverPod mounts one staging claim and the move's key, and nothing else.
func (r *run) moverPod(role, node, claim string, pass mover.Pass) *corev1.Pod {
	container := corev1.Container{
		Name: "mover", Image: r.Image, Args: append([]string{role}, pass.Args()...),
		Env:                      []corev1.EnvVar{{Name: "POD_IP", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "status.podIP"}}}},
		VolumeMounts:             []corev1.VolumeMount{{Name: "key", MountPath: keyDir, ReadOnly: true}},
		TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
		SecurityContext: &corev1.SecurityContext{
			RunAsUser: new(int64(0)), AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
			Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: capabilities[role]},
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
			// Any other type would have the volume relabelled, and the running workload locked out of it.
			SELinuxOptions: &corev1.SELinuxOptions{Type: "spc_t"},
		},
	}
	if pass.Block {
		container.VolumeDevices = []corev1.VolumeDevice{{Name: "data", DevicePath: volumePath}}
	} else {
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: "data", MountPath: volumePath, ReadOnly: role == send})
	}
	return &corev1.Pod{ObjectMeta: r.owned(pass.Name + "-" + role), Spec: corev1.PodSpec{
		NodeName: node, Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
		RestartPolicy: corev1.RestartPolicyNever, TerminationGracePeriodSeconds: new(int64(5)),
		ServiceAccountName: r.ServiceAccount, AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
		Containers: []corev1.Container{container},
		Volumes: []corev1.Volume{
			{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}},
			{Name: "key", VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: r.Name()}}},
		},
	}}
}

// The roles of a pass's two pods.
const (
	send    = "send"
	receive = "receive"
)

// capabilities let a sender read any file, and a receiver give each its owner, mode and attributes.
var capabilities = map[string][]corev1.Capability{
	send:    {"DAC_OVERRIDE"},
	receive: {"CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"},
}

// nextPV returns the claim's new PV: the target's volume, with all that was the claim's own in the old one.
func (r *run) nextPV(p part, target *corev1.PersistentVolume, policy corev1.PersistentVolumeReclaimPolicy) *corev1.PersistentVolume {
	next := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: model.VolumeOf(target).StandsFor()}, Spec: *target.Spec.DeepCopy()}
	marks := labels.Set{names.MovedBy: r.Name()}
	if old := p.pv; old != nil {
		next.Name, next.Labels, next.Annotations, next.OwnerReferences = old.Name, old.Labels, old.Annotations, old.OwnerReferences
		next.Spec.AccessModes, next.Spec.MountOptions = old.Spec.AccessModes, old.Spec.MountOptions
		marks[names.Replaces] = string(old.UID)
	}
	next.Labels = labels.Merge(next.Labels, labels.Set{names.RouteLabel: names.Route(r.To)})
	next.Annotations = labels.Merge(labels.Merge(next.Annotations, target.Annotations), marks)
	delete(next.Annotations, names.StandsFor)
	delete(next.Annotations, names.Fenced)

	next.Spec.ClaimRef, next.Spec.PersistentVolumeReclaimPolicy = p.Claim, policy
	if policy == corev1.PersistentVolumeReclaimDelete {
		next.Finalizers = []string{names.VolumeFinalizer}
	}
	return next
}

// stored returns what a record keeps of a PV.
func stored(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: pv.Name, UID: pv.UID, Labels: pv.Labels, Annotations: pv.Annotations}, Spec: pv.Spec}
}
