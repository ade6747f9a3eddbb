package inventory

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestWipingHook(t *testing.T) {
	for script, wipes := range map[string]bool{
		"rm -rf /plugins/disk /registration/disk-reg.sock": true,
		`sleep 1; rm -r "/plugins/disk/*"`:                 true,
		"rm -rf /plugins/":                                 true,
		"rm -f /plugins/disk/csi.sock":                     false,
		"rm -rf /plugins/disk2":                            false,
		"rm /tmp/ready && ls /plugins/disk":                false,
	} {
		onHost := func(name, path string) corev1.Volume {
			return corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}}}
		}
		pod := &corev1.Pod{Spec: corev1.PodSpec{
			Volumes: []corev1.Volume{onHost("socket", "/var/lib/kubelet/plugins/disk/"), onHost("plugins", "/var/lib/kubelet/plugins")},
			Containers: []corev1.Container{{Name: "sidecar", VolumeMounts: []corev1.VolumeMount{{Name: "socket", MountPath: "/csi"}}}, {
				Name: "cleanup", VolumeMounts: []corev1.VolumeMount{{Name: "plugins", MountPath: "/plugins"}},
				Lifecycle: &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{"sh", "-c", script}}}},
			}},
		}}
		if got := WipingHook(pod, "/csi/csi-node-provisioner"); (got == "cleanup") != wipes {
			t.Errorf("%s: got %q", script, got)
		}
	}
}
