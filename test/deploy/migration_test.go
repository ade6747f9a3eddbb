package deploy

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const (
	stockDriver = "testdata/driver.yaml"
	// ourImage is the one that the manual's kustomization names.
	ourImage = "example.com/csi-node-provisioner:v0.1.0"
)

// kustomize builds the manual's kustomization over a driver's manifests. edits are pairs of old and new text in that.
func (s *site) kustomize(driver string, edits ...string) (string, error) {
	dir := s.t.TempDir()
	kustomization := strings.NewReplacer(edits...).Replace(block(s.t, "migration.md", "# kustomization.yaml"))
	must(s.t, os.CopyFS(filepath.Join(dir, "csi-node-provisioner"), os.DirFS("../../deploy/kustomize")))
	must(s.t, os.WriteFile(filepath.Join(dir, "driver.yaml"), []byte(s.expand(driver)), 0o600))
	must(s.t, os.WriteFile(filepath.Join(dir, "kustomization.yaml"), []byte(s.expand(kustomization)), 0o600))
	program, err := cluster.KubernetesBinary(s.t.Context(), "kubectl")
	must(s.t, err)
	built, err := run(s.t, "", program, "kustomize", dir)
	// Each site needs a ClusterRoleBinding of its own.
	return strings.ReplaceAll(built, "name: csi-node-provisioner\n", "name: "+s.name+"-added\n"), err
}

func (s *site) upgrade() {
	s.t.Helper()
	built, err := s.kustomize(read(s.t, stockDriver))
	must(s.t, err)
	s.apply(built)
}

// roll replaces a node's pod, and returns once the new one has the image.
func (s *site) roll(n *node, image string) {
	s.t.Helper()
	eventually(s.t, func() error {
		pod := s.sidecarPod(n.name)
		got := pod.Spec.Containers[0].Image
		if got != image {
			must(s.t, s.Client.CoreV1().Pods(s.name).Delete(s.t.Context(), pod.Name, metav1.DeleteOptions{}))
		}
		return expect(nil, got == image, "node %s runs %s", n.name, got)
	})
}

func (s *site) startUpgraded(n *node, args ...string) *cluster.Sidecar {
	s.t.Helper()
	s.roll(n, ourImage)
	return s.startOurs(s.sidecarPod(n.name), append(args, "--csi-address="+n.socket, "--heartbeat-interval=2s", "--rescue-grace=3s")...)
}

func TestComponent(t *testing.T) {
	t.Parallel()
	s := newSite(t, "component")
	if _, err := s.kustomize(strings.Replace(read(t, stockDriver), "name: csi-provisioner", "name: other", 1)); err == nil {
		t.Error("the component took a DaemonSet without its container")
	}

	s.upgrade()
	s.apply(strings.NewReplacer("DRIVER_ACCOUNT", "driver", "DRIVER_NAMESPACE", s.name).Replace(block(t, "migration.md", "# optional-rbac.yaml")))
	n := s.addNode("component-a")
	requireEveryPermission(t, s.startUpgraded(n, "--enable-resize", "--enable-modify", "--mover-image=mover"))
	s.awaitLabel(n.name, readyPrefix+s.driver, "true")
	s.claim("data", on(n.name))
	s.awaitRetained(n.name)
	s.remove("data", n)
	// The manual says that a class can be guarded in place.
	kubectl(t, "", "patch", "storageclass", s.name, "-p", s.expand("allowedTopologies: [{matchLabelExpressions: [{key: "+classPrefix+`$site, values: ["true"]}]}]`))
	s.awaitLabel(n.name, classPrefix+s.name, "true")
	s.claim("stranded", on("component-gone"))
	s.released("stranded")
}

// TestStatusNamesWhatTheRulesLeaveOff asks for every feature, without the optional rules.
func TestStatusNamesWhatTheRulesLeaveOff(t *testing.T) {
	t.Parallel()
	s := newSite(t, "lacking")
	s.upgrade()
	n := s.addNode("lacking-a")
	s.startUpgraded(n, "--enable-resize", "--enable-modify", "--mover-image=mover")
	s.claim("data", on(n.name))
	s.remove("data", n)

	binary, err := cluster.Build(t.Context(), cluster.SidecarPackage)
	must(t, err)
	want := []string{"changing volumes' attributes", "moving volumes", "volume expansion"}
	eventually(t, func() error {
		status, err := run(t, "", binary, "status", "--driver", s.driver, "--kubeconfig", s.Kubeconfig)
		off := sets.New[string]()
		for _, match := range regexp.MustCompile(`off: ([^;]+);`).FindAllStringSubmatch(status, -1) {
			off.Insert(match[1])
		}
		return expect(err, slices.Equal(sets.List(off), want), "status says:\n%s", status)
	})
}

// TestMigration follows the manual: upgrade node by node, go back, and clean up.
func TestMigration(t *testing.T) {
	t.Parallel()
	peer := os.Getenv("PEER_SIDECAR")
	if peer == "" {
		t.Skip("set PEER_SIDECAR to an external-provisioner binary to run this test")
	}
	s := newSite(t, "migration")
	startPeer := func(n *node) *cluster.Sidecar {
		s.roll(n, "external-provisioner")
		process, _ := s.startContainer(peer, s.sidecarPod(n.name), "--csi-address="+n.socket)
		return process
	}
	provision := func(claim string, n *node) {
		t.Helper()
		s.claim(claim, on(n.name))
		s.bound(claim, n)
	}
	capacityNames := func() (names []string) {
		for _, c := range s.awaitCapacity(2, func(storagev1.CSIStorageCapacity) bool { return true }) {
			names = append(names, c.Name)
		}
		return names
	}

	s.apply(read(t, stockDriver))
	a, b := s.addNode("migration-a"), s.addNode("migration-b")
	onA, onB := startPeer(a), startPeer(b)
	provision("theirs", a)
	published := capacityNames()

	s.upgrade()
	onA.Kill()
	onA = s.startUpgraded(a)
	s.awaitCapacity(1, publishedBy(a.name))
	s.remove("theirs", a)
	provision("ours", a)

	// The coordinator leaves b alone, though b is silent for longer than it takes to rescue a claim.
	must(t, onB.Freeze())
	s.claim("mixed", on(b.name))
	must(t, s.AddNode(t.Context(), "migration-bare", nil))
	s.claim("driverless", on("migration-bare"))
	s.released("driverless")
	must(t, onB.Thaw())
	s.bound("mixed", b)
	onB.Kill()
	onB = s.startUpgraded(b)
	s.awaitCapacity(1, publishedBy(b.name))

	binary, err := cluster.Build(t.Context(), cluster.SidecarPackage)
	must(t, err)
	cleanup := func() error {
		_, err := run(t, "", binary, "cleanup", "--driver", s.driver, "--kubeconfig", s.Kubeconfig)
		return err
	}
	if cleanup() == nil {
		t.Fatal("cleanup ran while the sidecars did")
	}

	// With no coordinator left, nothing takes a node that has gone back for dead.
	must(t, errors.Join(onA.Stop(t.Context()), onB.Stop(t.Context())))
	unrouted := map[*node]*cluster.Sidecar{a: s.startUpgraded(a, "--routing=false"), b: s.startUpgraded(b, "--routing=false")}
	s.apply(read(t, stockDriver))
	for n, ours := range unrouted {
		eventually(t, func() error {
			open, err := ours.Metric(t.Context(), "csi_node_provisioner_journal_open_records", nil)
			return expect(err, open == 0, "%v records are open", open)
		})
		must(t, ours.Stop(t.Context()))
		must(t, os.RemoveAll(filepath.Join(s.stateDir(n.name), s.driver)))
		startPeer(n)
		provision("back-on-"+n.name, n)
	}
	eventually(t, cleanup)
	left := kubectl(t, "", "get", "--namespace", s.name, "leases,pvc", "--show-labels") +
		kubectl(t, "", "get", "--show-labels", "node/"+a.name, "node/"+b.name, "pv/"+s.bound("ours"), "pv/"+s.bound("mixed"))
	if strings.Contains(left, "csi-node-provisioner.io") {
		t.Errorf("cleanup left our marks:\n%s", left)
	}
	s.remove("ours", a)
	if now := capacityNames(); !slices.Equal(now, published) {
		t.Errorf("the capacity objects %v were replaced by %v", published, now)
	}
}
