package deploy

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"
)

const digest = "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

// podFields go into pods as they are, so null removes them.
var podFields = []string{"resources", "securityContext", "tolerations", "priorityClassName"}

type values = map[string]any

// leaves returns all values under a path, by their paths, such as "/image/tag". A pod's field counts as one.
func leaves(path string, tree values) values {
	found := values{}
	for key, value := range tree {
		if section, ok := value.(values); ok && len(section) > 0 && !slices.Contains(podFields, key) {
			maps.Copy(found, leaves(path+"/"+key, section))
		} else {
			found[path+"/"+key] = value
		}
	}
	return found
}

func defaults(t *testing.T) values {
	return leaves("", *decode[values](t, read(t, chart+"/values.yaml")))
}

// valuesFile is the inverse of leaves.
func valuesFile(t *testing.T, byPath values) string {
	tree := values{}
	for path, value := range byPath {
		must(t, unstructured.SetNestedField(tree, value, strings.Split(path, "/")[1:]...))
	}
	text, err := yaml.Marshal(tree)
	must(t, err)
	return string(text)
}

// chartWithDefaults returns a copy of the chart as helm upgrade --reuse-values sees it, with other defaults.
func chartWithDefaults(t *testing.T, text string) string {
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS(chart)))
	must(t, os.WriteFile(filepath.Join(dir, "values.yaml"), []byte(text), 0o600))
	return dir
}

func TestMissingAndBlankValuesMeanTheirDefaults(t *testing.T) {
	t.Parallel()
	const features = "{move: {enabled: true}, snapshots: {enabled: true, image: any}, monitoring: {podMonitor: true}}"
	want, err := render(t, "x", "x", features)
	must(t, err)
	given := leaves("", *decode[values](t, read(t, exampleValues)))
	maps.Copy(given, leaves("", *decode[values](t, features)))

	ofPods, blank, blankSections := values{}, values{}, values{}
	for path, value := range defaults(t) {
		_, isGiven := given[path]
		if slices.Contains(podFields, filepath.Base(path)) {
			ofPods[path] = value
		} else if !isGiven && path != "/driver/container" {
			blank[path] = nil
			blankSections["/"+strings.Split(path, "/")[1]] = nil
		}
	}
	delete(blankSections, "/driver")
	delete(blankSections, "/snapshots")

	for name, c := range map[string]struct{ chart, values string }{
		"blank values":              {chart, valuesFile(t, blank)},
		"blank sections":            {chart, valuesFile(t, blankSections)},
		"an earlier chart had none": {chartWithDefaults(t, valuesFile(t, ofPods)), ""},
	} {
		got, err := renderChart(t, c.chart, "x", "x", c.values, features)
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("%s: %v\n%.2000s", name, err, diff)
		}
	}
}

// Helm renders templates in an order of its own, so each must see to the defaults.
func TestEveryTemplateStartsWithTheValues(t *testing.T) {
	t.Parallel()
	for _, pattern := range []string{"*.yaml", "*.txt", "*/*.yaml"} {
		paths, err := filepath.Glob(chart + "/templates/" + pattern)
		must(t, expect(err, len(paths) > 0, "no template matches %s", pattern))
		for _, path := range paths {
			if !strings.HasPrefix(read(t, path), `{{- include "cnp.values" . -}}`) {
				t.Errorf("%s does not start with cnp.values", path)
			}
		}
	}
}

func TestNullRemovesAPodsField(t *testing.T) {
	t.Parallel()
	rendered, err := render(t, "x", "x", "{daemonSet: {priorityClassName: null}, sidecar: {securityContext: {runAsUser: null}}}")
	must(t, err)
	if pod := sidecarSpec(t, rendered); pod.PriorityClassName != "" || pod.Containers[0].SecurityContext.RunAsUser != nil {
		t.Errorf("the pod is %v", pod)
	}
}

// TestSlipsInEveryValueAreNamed makes one kind of slip in all values at once, as the schema reports them all.
func TestSlipsInEveryValueAreNamed(t *testing.T) {
	t.Parallel()
	otherType, spaced, empty := values{}, values{}, values{}
	for path, value := range defaults(t) {
		switch value := value.(type) {
		case string:
			otherType[path], spaced[path] = 1.1, value+" "
			if value != "" && !slices.Contains(podFields, filepath.Base(path)) {
				empty[path] = ""
			}
		case []any:
			otherType[path], spaced[path], empty[path] = "a", []any{" a"}, []any{""}
		default:
			otherType[path], spaced[path], empty[path] = fmt.Sprint(value), " ", ""
		}
	}
	for _, slips := range []values{otherType, spaced, empty} {
		_, err := render(t, "x", "x", valuesFile(t, slips))
		// Releases of Helm write a path with slashes or with dots.
		said := strings.ReplaceAll(fmt.Sprint(err), "/", ".")
		for path, slip := range slips {
			if !strings.Contains(said, strings.ReplaceAll(path[1:], "/", ".")) {
				t.Errorf("the chart takes %#v for %s", slip, path)
			}
		}
	}
}

func sidecarSpec(t *testing.T, rendered string) corev1.PodSpec {
	return decode[appsv1.DaemonSet](t, document(rendered, "DaemonSet")).Spec.Template.Spec
}

func TestImageMayHaveADigest(t *testing.T) {
	t.Parallel()
	for tag, want := range map[string]string{digest: "host:5000/a@" + digest, "v1@" + digest: "host:5000/a:v1@" + digest} {
		rendered, err := render(t, "x", "x", `{image: {repository: "host:5000/a", tag: "`+tag+`"}, move: {enabled: true, image: mover, bandwidth: 1Ki}}`)
		must(t, err)
		if got := sidecarSpec(t, rendered).Containers[0].Image; got != want {
			t.Errorf("the tag %s gives %s", tag, got)
		}
	}
}

func TestStateIsOutsideKubeletsDirectory(t *testing.T) {
	t.Parallel()
	rendered, err := render(t, "x", "x", "{sidecar: {extraArgs: [--state-dir=/csi/own]}, snapshots: {enabled: true, image: any}}")
	must(t, err)
	pod := sidecarSpec(t, rendered)
	if dirs := stateFlags(pod); !slices.Equal(dirs, []string{"--state-dir=/state", "--state-dir=/csi/own"}) {
		t.Errorf("the flags are %v, and the last one wins", dirs)
	}
	if got := mountsOf(pod, "/var/lib/csi-node-provisioner"); !slices.Equal(got, []string{"csi-node-provisioner:/state"}) {
		t.Errorf("the state is mounted at %v", got)
	}
}

func stateFlags(pod corev1.PodSpec) []string {
	return slices.DeleteFunc(slices.Clone(pod.Containers[0].Args), func(arg string) bool { return !strings.Contains(arg, "state-dir") })
}

// mountsOf returns each container and path at which a pod mounts a directory of its node.
func mountsOf(pod corev1.PodSpec, hostPath string) (found []string) {
	for _, container := range pod.Containers {
		for _, mount := range container.VolumeMounts {
			if slices.ContainsFunc(pod.Volumes, func(v corev1.Volume) bool {
				return v.Name == mount.Name && v.HostPath != nil && v.HostPath.Path == hostPath
			}) {
				found = append(found, container.Name+":"+mount.MountPath)
			}
		}
	}
	return found
}
