package transfer

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Where a mover finds its volume, and its key and order.
const (
	volumePath = "/data"
	controlDir = "/control"
)

const containerName = "mover"

// attributesCapability is what it takes even to learn that a file has a trusted.* attribute.
const attributesCapability corev1.Capability = "SYS_ADMIN"

// capabilities let a sender read any file, and a receiver give each its owner, mode and attributes.
var capabilities = map[string][]corev1.Capability{
	send:    {"DAC_OVERRIDE", attributesCapability},
	receive: {"CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP", attributesCapability},
}

// seesAllAttributes reports whether a mover still has the capability that it was made with. A device has no attributes.
func seesAllAttributes(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool {
		granted := ptr.Deref(ptr.Deref(c.SecurityContext, corev1.SecurityContext{}).Capabilities, corev1.Capabilities{})
		return c.Name == containerName && (len(c.VolumeDevices) > 0 || slices.Contains(granted.Add, attributesCapability))
	})
}

func (p pair) receiverPod() *corev1.Pod { return p.pod(receive, p.volume.To, p.volume.TargetClaim) }

func (p pair) senderPod() *corev1.Pod {
	p.config.Address = p.receiver.pod.Status.PodIP
	pod := p.pod(send, p.volume.From, p.volume.SourceClaim)
	if p.stage == Last {
		pod.Annotations[names.MoverOrder] = mover.LastPass
	}
	return pod
}

// pod mounts one staging claim and the job's key, and nothing else.
func (p pair) pod(role, node, claim string) *corev1.Pod {
	meta := p.job.Owned(p.config.Name + "-" + role)
	meta.Labels = labels.Merge(p.Pod.Labels, meta.Labels)
	meta.Labels["cluster.x-k8s.io/drain"] = "skip" // Cluster API would evict each new mover.
	meta.Annotations = labels.Merge(p.Pod.Annotations, nil)
	delete(meta.Annotations, names.MoverOrder)
	// Kubelet has a volume relabelled for SELinux unless its source is read-only. Some drivers would make a device so for the workload too.
	data := &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim, ReadOnly: role == send && !p.volume.Block}
	return &corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{
		NodeName:                      node,
		Tolerations:                   []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
		PriorityClassName:             p.Pod.PriorityClassName,
		RestartPolicy:                 corev1.RestartPolicyNever,
		TerminationGracePeriodSeconds: new(int64(5)),
		ServiceAccountName:            p.ServiceAccount,
		AutomountServiceAccountToken:  new(false),
		EnableServiceLinks:            new(false),
		Containers:                    []corev1.Container{p.container(role)},
		Volumes: []corev1.Volume{
			{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: data}},
			{Name: "control", VolumeSource: corev1.VolumeSource{Projected: p.control()}},
		},
	}}
}

func (p pair) container(role string) corev1.Container {
	podIP := &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "status.podIP"}}
	container := corev1.Container{
		Name:                     containerName,
		Image:                    p.Image,
		Command:                  []string{"/mover"},
		Args:                     append([]string{role}, p.config.Args()...),
		Env:                      []corev1.EnvVar{{Name: "POD_IP", ValueFrom: podIP}},
		Resources:                p.Pod.ResourcesOr(corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("10m"), corev1.ResourceMemory: resource.MustParse("32Mi")}),
		VolumeMounts:             []corev1.VolumeMount{{Name: "control", MountPath: controlDir, ReadOnly: true}},
		TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
		SecurityContext: &corev1.SecurityContext{
			RunAsUser: new(int64(0)), AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
			Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: capabilities[role]},
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
			// Any other type would have the volume relabelled, and the running workload locked out of it.
			SELinuxOptions: &corev1.SELinuxOptions{Type: "spc_t"},
		},
	}
	if p.volume.Block {
		container.SecurityContext.Capabilities.Add = []corev1.Capability{"DAC_OVERRIDE"}
		container.VolumeDevices = []corev1.VolumeDevice{{Name: "data", DevicePath: volumePath}}
	} else {
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: "data", MountPath: volumePath, ReadOnly: role == send})
	}
	return container
}

// control holds the order, and both halves of the key. Neither half is in the pod itself, which sidecars may read.
func (p pair) control() *corev1.ProjectedVolumeSource {
	order := &corev1.ObjectFieldSelector{FieldPath: "metadata.annotations['" + names.MoverOrder + "']"}
	return &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{
		{Secret: &corev1.SecretProjection{LocalObjectReference: corev1.LocalObjectReference{Name: p.job.Name}}},
		{ConfigMap: &corev1.ConfigMapProjection{
			LocalObjectReference: corev1.LocalObjectReference{Name: p.job.saltName()},
			Items:                []corev1.KeyToPath{{Key: mover.RecordHalf, Path: mover.RecordHalf}},
		}},
		{DownwardAPI: &corev1.DownwardAPIProjection{Items: []corev1.DownwardAPIVolumeFile{{Path: mover.OrderFile, FieldRef: order}}}},
	}}
}
