package e2e

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// awaitOutput runs a subcommand until its output has all the parts.
func (w *world) awaitOutput(args []string, parts ...string) {
	w.Helper()
	var out string
	err := wait.PollUntilContextTimeout(w.ctx, time.Second, patience, true, func(context.Context) (bool, error) {
		out, _ = w.command(args...)
		return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(out, part) }), nil
	})
	if err != nil {
		w.Fatalf("%q never printed all of %q; the last was:\n%s", args, parts, out)
	}
}

func (w *world) awaitExplained(target, reason string, parts ...string) {
	w.Helper()
	w.awaitOutput([]string{"explain", target, "-o", "json"}, append(parts, `"reason": "`+reason+`"`)...)
}

func TestExplainNamesEachCause(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	w.class(allowing(w.readyLabel()))
	w.trackCapacity()
	a, bare := w.node("a", "1Gi"), w.bareNode("bare", "1Gi")

	w.claim("unrouted", "1Mi", on(a))
	w.awaitExplained("pvc/unrouted", "NoCoordinator")
	w.startCoordinator("--rescue-grace=1h")
	w.awaitExplained("pvc/unrouted", "Bound", a.name)

	w.claim("lonely", "1Mi")
	w.claim("classless", "1Mi", inClass("absent"))
	w.claim("stranded", "1Mi", on(bare))
	w.claim("bypassed", "1Mi")
	w.pod("named", "bypassed", func(spec *corev1.PodSpec) { spec.NodeName = a.name })
	w.pod("claimless", "absent")
	w.claim("large", "5Gi")
	w.pod("large", "large")
	w.claim("sourceless", "1Mi", on(a), cloneOf("absent"))
	a.driver.Inject("CreateVolume", driver.Fault{Code: codes.PermissionDenied})
	w.claim("refused", "1Mi", on(a))

	w.awaitExplained("pvc/lonely", "WaitingForPod")
	w.awaitExplained("pvc/classless", "ClassMissing")
	w.awaitExplained("pvc/stranded", "SelectedNodeUnserved", "no driver")
	w.awaitExplained("pvc/bypassed", "PodHasNodeName")
	w.awaitExplained("pod/named", "PodHasNodeName", "nodeSelector")
	w.awaitExplained("pod/claimless", "ClaimMissing")
	w.awaitExplained("pvc/sourceless", "SourceNotReady")
	w.awaitExplained("pvc/refused", "ProvisioningFailed", "PermissionDenied")
	w.awaitOutput([]string{"explain", "Pods", "large"}, "pod/large: No node can take the 5Gi", "1023Mi free of 5Gi needed", "no driver", "What to do:")

	for args, says := range map[string]string{"explain svc/x": "neither pod/NAME nor pvc/NAME", "explain pod/absent": "not found", "status -o yaml": "text or json"} {
		out, err := w.command(strings.Fields(args)...)
		equal(w, args+" fails", err != nil, true)
		w.contains(out, says)
	}
}

func TestStatusShowsNodesAndMistakes(t *testing.T) {
	w := newWorld(t, "--heartbeat-interval=3s", "--rescue-grace=1h")
	w.class()
	a, bare := w.bareNode("a", "4Gi"), w.bareNode("bare", "1Gi")
	orphan := must(a.driver.AddVolume(driver.Volume{Name: "orphan", Bytes: 1 << 30}))(w)
	a.start()
	publish := make(chan struct{})
	a.proxy.Intercept(cluster.Writes("persistentvolumes"), cluster.Hang(publish))
	w.claim("data", "1Gi", on(a))
	status := []string{"status", "--driver", w.driver}
	w.awaitOutput(append(status, "-o", "json"), `"openRecords": 1`, `"freeBytes": 2147483648`)
	close(publish)
	w.awaitBoundOn("data", a)
	w.claim("stranded", "1Gi", on(bare))
	w.awaitOutput(status,
		"node/"+a.name, "1.0Gi       2.0Gi", "Needs attention", w.name+"/stranded, on node "+bare.name+", for ", "s: SelectedNodeUnserved.", orphan.ID, "Nothing keeps the claims of class "+w.name)

	// A node's figures are those of its last heartbeat, which may be from the middle of the create.
	awaitEqual(w, "the node, and whether the coordinator is live", func() []any {
		var report struct {
			Drivers []struct {
				Coordinator struct{ Live bool }
				Nodes       []map[string]any
			}
		}
		w.check(json.Unmarshal([]byte(must(w.command(append(status, "-o", "json")...))(w)), &report))
		of := report.Drivers[0]
		return []any{slices.DeleteFunc(of.Nodes, func(n map[string]any) bool { return n["node"] != a.name }), of.Coordinator.Live}
	}, []any{[]map[string]any{{
		"node": a.name, "ready": true, "state": "ready", "volumes": 1.0, "orphaned": []any{orphan.ID},
		"classes": []any{map[string]any{"class": w.name, "requestedBytes": float64(1 << 30), "freeBytes": float64(2 << 30)}},
	}}, true})
}

func TestWorksAsAKubectlPlugin(t *testing.T) {
	w := newWorld(t)
	w.claim("data", "1Gi")
	dir := w.TempDir()
	for _, name := range []string{"kubectl-csi_node_provisioner", "kubectl_complete-csi_node_provisioner"} {
		w.check(os.Symlink(cli, filepath.Join(dir, name)))
	}
	path := must(cluster.KubernetesBinary(w.ctx, "kubectl"))(w)
	kubectl := func(args ...string) string {
		cmd := exec.CommandContext(w.ctx, path, args...)
		cmd.Env = []string{"PATH=" + dir, "KUBECONFIG=" + w.control.Kubeconfig, "HOME=" + dir}
		return string(must(cmd.CombinedOutput())(w))
	}
	w.contains(kubectl("csi-node-provisioner"), "kubectl csi-node-provisioner [command]", "explain")
	w.contains(kubectl("csi-node-provisioner", "explain", "pvc/data", "--namespace", w.name), "pvc/data: ")
	w.contains(kubectl("__complete", "csi-node-provisioner", "explain", "-n", w.name, "pvc/d"), "pvc/data\n")
}

func TestCleanupRemovesOurMarksAndNothingElse(t *testing.T) {
	w := newWorld(t, "--heartbeat-interval=1s")
	w.class()
	a := w.node("a", "10Gi")
	name := w.bind("data", a)
	a.awaitCapacity("9Gi")
	cleanup := []string{"cleanup", "--driver", w.driver}
	w.awaitOutput(cleanup, "still running")
	w.awaitOutput(append(cleanup, "--dry-run"), "Would remove the labels on node/"+a.name)
	equal(w, "label after a dry run", a.has(w.readyLabel()), true)
	a.powerOff()
	w.awaitOutput(cleanup, "Removed")
	leases := must(w.api.CoordinationV1().Leases(w.name).List(w.ctx, metav1.ListOptions{}))(w).Items
	equal(w, "what is left", []any{a.has(w.readyLabel()), len(w.getPV(name).Labels), len(w.getClaim("data").Labels), len(leases), len(a.capacities())}, []any{false, 0, 0, 0, 1})
	equal(w, "the finalizer stays", slices.Contains(w.getPV(name).Finalizers, volumeFinalizer), true)
	must(w.command(append(cleanup, "--capacity")...))(w)
	equal(w, "capacity objects", len(a.capacities()), 0)
}
