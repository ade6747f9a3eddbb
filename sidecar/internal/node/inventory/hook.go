package inventory

import (
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// WipingHook names a container of the sidecar's pod whose preStop hook removes the state directory, or returns "".
// It knows only a plain rm of a host path, which is what drivers' charts have.
func WipingHook(pod *corev1.Pod, stateDir string) string {
	var onHost []string
	for _, c := range pod.Spec.Containers {
		if dir := hostPath(pod, c, stateDir); dir != "" {
			onHost = append(onHost, dir)
		}
	}
	for _, c := range pod.Spec.Containers {
		if c.Lifecycle == nil || c.Lifecycle.PreStop == nil || c.Lifecycle.PreStop.Exec == nil {
			continue
		}
		for _, removed := range removedBy(strings.Join(c.Lifecycle.PreStop.Exec.Command, " ")) {
			removed = hostPath(pod, c, removed)
			if removed != "" && slices.ContainsFunc(onHost, func(dir string) bool { return within(dir, removed) }) {
				return c.Name
			}
		}
	}
	return ""
}

var rmCommand = regexp.MustCompile(`\brm\s+[^;&|\n]*`)

// removedBy returns the words of a script's rm commands, as paths.
func removedBy(script string) (paths []string) {
	for _, command := range rmCommand.FindAllString(script, -1) {
		for word := range strings.FieldsSeq(command) {
			paths = append(paths, path.Clean(strings.TrimSuffix(strings.Trim(word, `"'`), "/*")))
		}
	}
	return paths
}

// hostPath returns where a container's path is on the node, or "" if it is not.
func hostPath(pod *corev1.Pod, c corev1.Container, inside string) (found string) {
	var deepest string
	for _, mount := range c.VolumeMounts {
		at := path.Clean(mount.MountPath)
		i := slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })
		if i < 0 || pod.Spec.Volumes[i].HostPath == nil {
			continue
		}
		if within(inside, at) && len(at) > len(deepest) {
			deepest = at
			found = path.Join(pod.Spec.Volumes[i].HostPath.Path, mount.SubPath, strings.TrimPrefix(inside, at))
		}
	}
	return found
}

func within(name, dir string) bool { return strings.HasPrefix(name+"/", dir+"/") }
