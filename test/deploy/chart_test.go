package deploy

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const (
	chart         = "../../deploy/chart"
	exampleValues = "../../deploy/examples/values.yaml"
	manifests     = "../../deploy/manifests/install.yaml"
)

var update = flag.Bool("update", false, "write deploy/manifests and the chart's copies of its defaults and the CRD again")

// render runs helm template on the example's values, and then these.
func render(t *testing.T, release, namespace string, values ...string) (string, error) {
	t.Helper()
	return renderChart(t, chart, release, namespace, values...)
}

func renderChart(t *testing.T, dir, release, namespace string, values ...string) (string, error) {
	t.Helper()
	args := []string{"template", release, dir, "--namespace", namespace, "--values", exampleValues}
	for i, text := range values {
		path := filepath.Join(t.TempDir(), fmt.Sprint(i))
		must(t, os.WriteFile(path, []byte(text), 0o600))
		args = append(args, "--values", path)
	}
	return run(t, "", tool(t, "helm"), args...)
}

// document returns the first document of a kind, from its kind on.
func document(manifests, kind string) string {
	_, rest, _ := strings.Cut(manifests, "\nkind: "+kind+"\n")
	first, _, _ := strings.Cut(rest, "\n---")
	return first
}

// TestManifests runs before the parallel tests, as it may write to the chart.
func TestManifests(t *testing.T) {
	requireGenerated(t, chart+"/files/defaults.yaml", `# A copy of values.yaml, which templates cannot read. Do not edit it here:
#   go test ./test/deploy -run TestManifests -update
`+read(t, chart+"/values.yaml"))
	requireGenerated(t, chart+"/files/crd.yaml", read(t, "../../deploy/crds/csi-node-provisioner.io_volumemoves.yaml"))

	rendered, err := render(t, "example", "example-csi")
	must(t, err)
	// Releases of Helm differ in their blank lines.
	want := `# Rendered from deploy/chart and deploy/examples/values.yaml. Do not edit it here:
#   go test ./test/deploy -run TestManifests -update
apiVersion: v1
kind: Namespace
metadata:
  name: example-csi
  labels: {pod-security.kubernetes.io/enforce: privileged}
` + regexp.MustCompile(`\n\s*\n`).ReplaceAllString(rendered, "\n")
	requireGenerated(t, manifests, want)
}

func requireGenerated(t *testing.T, path, want string) {
	t.Helper()
	if *update {
		must(t, os.WriteFile(path, []byte(want), 0o600))
	}
	if diff := cmp.Diff(read(t, path), want); diff != "" {
		t.Errorf("%s has drifted; run go test ./test/deploy -run TestManifests -update\n%s", path, diff)
	}
}

func TestChartLints(t *testing.T) {
	t.Parallel()
	_, err := run(t, "", tool(t, "helm"), "lint", "--strict", chart, "--values", exampleValues)
	must(t, err)
}

func TestChartRefusesMistakes(t *testing.T) {
	t.Parallel()
	for values, complaint := range map[string]string{
		`driver: {name: ""}`:                                                    "name",
		`driver: {name: "it's"}`:                                                "name",
		`driver: {container: {image: null}}`:                                    "image",
		`resize: {enable: true}`:                                                "enable",
		`daemonSet: {maxUnavailable: 0}`:                                        "maxUnavailable",
		`storageClasses: [{name: a, guard: room}]`:                              "guard",
		`snapshots: {enabled: true}`:                                            "snapshots.image",
		`snapshots: {classes: [{name: a}]}`:                                     "snapshots.enabled",
		`storageClasses: [{name: a}, {name: b}, {name: a}]`:                     "the class a twice",
		`snapshots: {enabled: true, image: x, classes: [{name: a}, {name: a}]}`: "the class a twice",
		`move: {bandwidth: "100"}`:                                              "at least 1Ki",
		`move: {bandwidth: 1k}`:                                                 "at least 1Ki",
		`secrets: {enabled: true}`:                                              "secrets.allNamespaces",
		`secrets: {enabled: true, namespaces: [""]}`:                            "namespaces",
		`secrets: {namespaces: [a], allNamespaces: true}`:                       "either",
		`image: {repository: "example.com/a:v1"}`:                               "repository",
		`sidecar: {extraArgs: ["--timeout 5s"]}`:                                "extraArgs",

		`move: {bandwidth: 10MB}`: "bandwidth",
		`storageClasses: [{name: a, annotations: {csi-node-provisioner.io/move: Allowed}}]`: "move.enabled",
		`templateCapacity: {a: 10GB}`: "templateCapacity",
		`storageClasses: [{name: a, annotations: {csi-node-provisioner.io/on-node-loss: " Delete"}}]`: "deleteOnNodeLoss",
	} {
		_, err := render(t, "x", "x", values)
		if _, said, _ := strings.Cut(fmt.Sprint(err), "Error:"); !strings.Contains(said, complaint) {
			t.Errorf("%s: got %v, want a complaint about %s", values, err, complaint)
		}
	}
}

func TestChartGuardsClasses(t *testing.T) {
	t.Parallel()
	const zone = "{matchLabelExpressions: [{key: zone, values: [a]}]}"
	long := strings.Repeat("a", 45) + "-" + strings.Repeat("b", 30)
	for class, want := range map[string]string{
		"{name: a}":                          "[{[{" + readyPrefix + "local.example.com [true]}]}]",
		"{name: a, guard: none}":             "[]",
		"{name: " + long + ", guard: class}": "[{[{" + classPrefix + route(long) + " [true]}]}]",
		"{name: a, guard: class, allowedTopologies: [" + zone + ", " + zone + "]}": strings.ReplaceAll(
			"[@ @]", "@", "{[{zone [a]} {"+classPrefix+"a [true]}]}"),
	} {
		rendered, err := render(t, "x", "x", "storageClasses: ["+class+"]")
		must(t, err)
		if got := fmt.Sprint(decode[storagev1.StorageClass](t, document(rendered, "StorageClass")).AllowedTopologies); got != want {
			t.Errorf("%s:\n got %s\nwant %s", class, got, want)
		}
	}
}

func TestChartGrantsLittleByDefault(t *testing.T) {
	t.Parallel()
	rendered, err := render(t, "x", "x")
	must(t, err)
	for _, optional := range []string{"resources: [secrets]", "persistentvolumeclaims/status], verbs", "pods], verbs: [delete]", "pods/eviction], verbs"} {
		if strings.Contains(rendered, optional) {
			t.Errorf("the defaults grant %q", optional)
		}
	}
}

func TestValuesForSELinuxKeepTheRestOfTheSecurityContext(t *testing.T) {
	t.Parallel()
	rendered, err := render(t, "x", "x", block(t, "install.md", "spc_t"), "snapshots: {enabled: true, image: any}")
	must(t, err)
	for _, c := range decode[appsv1.DaemonSet](t, document(rendered, "DaemonSet")).Spec.Template.Spec.Containers[:2] {
		if got := c.SecurityContext; got.SELinuxOptions == nil || got.SELinuxOptions.Type != "spc_t" || !*got.ReadOnlyRootFilesystem {
			t.Errorf("%s has %v", c.Name, got)
		}
	}
}

// TestValuesForGKE has an API server that limits the system priority classes in the same way.
func TestValuesForGKE(t *testing.T) {
	t.Parallel()
	admission := filepath.Join(t.TempDir(), "admission.yaml")
	must(t, os.WriteFile(admission, []byte(`
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: ResourceQuota
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: ResourceQuotaConfiguration
      limitedResources:
        - resource: pods
          matchScopes: [{scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}]
`), 0o600))
	c, err := cluster.Start(t.Context(), cluster.Options{
		NoScheduler: true, APIServerArgs: []string{"--admission-control-config-file=" + admission}, ControllerManagerArgs: []string{"--controllers=resourcequota-controller"},
	})
	must(t, err)
	t.Cleanup(func() { must(t, c.Stop()) })

	install := func(values ...string) (errs error) {
		rendered, err := render(t, "x", "default", values...)
		must(t, errors.Join(err, c.Apply(t.Context(), rendered)))
		for _, kind := range []string{"DaemonSet", "Deployment"} {
			template := decode[struct {
				Spec struct{ Template corev1.PodTemplateSpec }
			}](t, document(rendered, kind)).Spec.Template
			pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "any"}, Spec: template.Spec}
			_, err := c.Client.CoreV1().Pods("default").Create(t.Context(), pod, metav1.CreateOptions{DryRun: dryRun})
			errs = errors.Join(errs, err)
		}
		return errs
	}
	if err := install(); !strings.Contains(fmt.Sprint(err), "insufficient quota") {
		t.Fatalf("without the value, the pods get: %v", err)
	}
	eventually(t, func() error { return install(block(t, "install.md", "criticalPodQuota")) })
}
