package deploy

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
)

const wipingHook = `
        - name: cleanup
          image: shell
          lifecycle: {preStop: {exec: {command: [sh, -c, rm -rf /plugins/$driver]}}}
          volumeMounts: [{name: plugins, mountPath: /plugins}]
`

// shapes returns small manifests that are shaped like public drivers', or the real ones in $DRIVER_MANIFESTS.
func shapes(t *testing.T) map[string]string {
	if dir := os.Getenv("DRIVER_MANIFESTS"); dir != "" {
		found := map[string]string{}
		files, err := filepath.Glob(filepath.Join(dir, "*.yaml"))
		must(t, expect(err, len(files) > 0, "%s has no manifests", dir))
		for _, file := range files {
			found[strings.TrimSuffix(filepath.Base(file), ".yaml")] = read(t, file)
		}
		return found
	}
	shape := func(edits ...string) string { return strings.NewReplacer(edits...).Replace(read(t, stockDriver)) }
	return map[string]string{
		"no-namespace": shape("metadata: {name: driver, namespace: $site}", "metadata: {name: driver}", "{name: driver, image: driver}", "{name: disk-provisioner, image: driver}"),
		"old-names":    shape("serviceAccountName:", "serviceAccount:", "name: csi-provisioner", "name: external-provisioner"),
		"hook":         shape("name: csi-provisioner", "name: external-provisioner", "image: driver}\n", "image: driver}"+wipingHook),
	}
}

// TestManifestShapes migrates each manifest as the manual says, and provisions with its flags and its account.
func TestManifestShapes(t *testing.T) {
	t.Parallel()
	for name, manifest := range shapes(t) {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, "shape-"+name)
			s.noAttach = !strings.Contains(manifest, "volumeattachments")
			recipe := "namespace: $site\ncomponents:\n"
			if strings.Contains(manifest, "serviceAccount:") {
				recipe += "  - csi-node-provisioner/service-account\n"
			}
			built, err := s.kustomize(manifest, "components:\n", recipe)
			must(t, err)
			if swapped := strings.Count(built, "image: "+ourImage); swapped != 1 {
				t.Fatalf("%d containers have our image", swapped)
			}
			kubectl(t, built, "apply", "--filename=-")
			s.apply("{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: $site}, provisioner: $driver, volumeBindingMode: WaitForFirstConsumer}")

			n := s.addNode(s.name)
			pod := s.sidecarPod(n.name)
			pod.Spec.Containers = slices.DeleteFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Image != ourImage })
			s.startOurs(pod, "--csi-address="+n.socket)
			s.awaitLabel(n.name, readyPrefix+s.driver, "true")
			s.awaitCapacity(1, func(c storagev1.CSIStorageCapacity) bool { return c.StorageClassName == s.name })
			s.claim("data", on(n.name))
			s.awaitClaim("data", "routed", func(c *corev1.PersistentVolumeClaim) bool { return c.Labels[routeLabel] == n.name })
			s.remove("data", n)
		})
	}
}

func TestComponentKeepsTheStateOutsideKubeletsDirectory(t *testing.T) {
	t.Parallel()
	s := &site{t: t, name: "state", driver: "state.example.com"}
	const mount = "/csi-node-provisioner-state"
	for name, c := range map[string]struct{ flags, component, want string }{
		"by default":                   {want: "--state-dir=" + mount},
		"with the component state-dir": {component: "  - csi-node-provisioner/state-dir\n", want: "--state-dir=" + mount},
		"unless the user has chosen":   {flags: "--state-dir=/own, ", want: "--state-dir=/own"},
	} {
		built, err := s.kustomize(strings.Replace(read(t, stockDriver), "args: [", "args: ["+c.flags, 1), "components:\n", "components:\n"+c.component)
		must(t, err)
		pod := sidecarSpec(t, built)
		if got := stateFlags(pod); !slices.Equal(got, []string{c.want}) {
			t.Errorf("%s: the flags are %v", name, got)
		}
		if got := mountsOf(pod, "/var/lib/csi-node-provisioner"); !slices.Equal(got, []string{"csi-provisioner:" + mount}) {
			t.Errorf("%s: the state is mounted at %v", name, got)
		}
	}
}

func TestHookThatWipesTheJournalIsNamed(t *testing.T) {
	t.Parallel()
	s := newSite(t, "wiped")
	n := s.addNode("wiped-a")
	manifest := strings.NewReplacer("image: driver}\n", "image: driver}"+wipingHook, "mountPath: /csi", "mountPath: "+filepath.Dir(n.socket)).Replace(read(t, stockDriver))
	built, err := s.kustomize(manifest)
	must(t, err)
	s.apply(built)
	s.startUpgraded(n, "--state-dir="+filepath.Dir(n.socket)+"/state")
	eventually(t, func() error {
		said := kubectl(t, "", "get", "events", "--field-selector=reason=JournalAtRisk,involvedObject.name="+n.name)
		return expect(nil, strings.Contains(said, "container cleanup"), "the events are %q", said)
	})
}
