package deploy

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func requireEveryPermission(t *testing.T, processes ...*cluster.Sidecar) {
	t.Helper()
	for _, process := range processes {
		if log := process.Log(); strings.Contains(log, "A permission is missing") {
			t.Errorf("a feature is off:\n%s", log)
		}
	}
}

// TestFeatures runs each feature with the chart's flags, accounts and policy.
func TestFeatures(t *testing.T) {
	t.Parallel()
	s := newSite(t, "features")
	s.install(`
resize: {enabled: true}
modify: {enabled: true}
snapshots: {enabled: true, image: csi-snapshotter, classes: [{name: $site}]}
secrets: {enabled: true, namespaces: [$site]}
coordinator: {deleteOnNodeLoss: true}
storageClasses:
  - {name: $site, guard: class}
  - {name: $site-now, volumeBindingMode: Immediate, annotations: {csi-node-provisioner.io/every-node: allowed}}
  - name: $site-secret
    parameters:
      csi.storage.k8s.io/provisioner-secret-name: key
      csi.storage.k8s.io/provisioner-secret-namespace: $site
      csi.storage.k8s.io/node-stage-secret-name: key
      csi.storage.k8s.io/node-stage-secret-namespace: $site
`)
	other := corev1.Taint{Key: "example.com/other", Effect: corev1.TaintEffectPreferNoSchedule}
	a := s.addNode("features-a", corev1.Taint{Key: taintPrefix + s.driver, Effect: corev1.TaintEffectNoSchedule}, other)
	// Its route, its managed-by label and the name of its Lease are all shortened.
	b := s.addNode("features-b" + strings.Repeat(".long-name", 23))
	s.apply(capacity("inherited", "external-provisioner-"+a.name, "") + "nodeTopology: {matchLabels: {" + topologyKey + ": host-features-a-0}}")
	requireEveryPermission(t, s.startCoordinator(), s.startSidecar(a), s.startSidecar(b))

	feature := func(name string, test func(*site)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(s.in(t))
		})
	}
	feature("labels and taint", func(s *site) {
		for _, n := range []*node{a, b} {
			s.awaitLabel(n.name, readyPrefix+s.driver, "true")
			s.awaitLabel(n.name, classPrefix+s.name, "true")
		}
		s.awaitNode(a.name, "untainted", func(n *corev1.Node) bool { return slices.Equal(n.Spec.Taints, []corev1.Taint{other}) })
	})
	feature("capacity", func(s *site) {
		s.awaitCapacity(2, publishedBy(b.name))
		s.awaitCapacity(1, func(c storagev1.CSIStorageCapacity) bool {
			return c.Name == "inherited" && publishedBy(a.name)(c) && c.OwnerReferences[0].Kind == "DaemonSet"
		})
	})
	feature("scheduled pod", func(s *site) {
		s.claim("scheduled", "")
		s.consume("scheduled")
		s.pod(func(pod *corev1.Pod) bool { return pod.Name == "scheduled" && pod.Spec.NodeName != "" })
	})
	feature("resize and delete", func(s *site) {
		s.claim("grown", on(b.name))
		s.bound("grown", b)
		s.awaitRetained(b.name)
		s.patchClaim("grown", `{"spec": {"resources": {"requests": {"storage": "2Gi"}}}}`)
		s.awaitClaim("grown", "grown", func(c *corev1.PersistentVolumeClaim) bool { return c.Status.Capacity.Storage().Value() == 2*gi })
		s.remove("grown", b)
	})
	feature("modify", func(s *site) {
		s.needAttributes()
		s.apply("{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: $site-new}, driverName: $driver, parameters: {iops: low}}")
		s.claim("modified", on(b.name))
		s.bound("modified", b)
		s.patchClaim("modified", s.expand(`{"spec": {"volumeAttributesClassName": "$site-new"}}`))
		s.awaitClaim("modified", "modified", func(c *corev1.PersistentVolumeClaim) bool { return c.Status.CurrentVolumeAttributesClassName != nil })
	})
	feature("Immediate", func(s *site) {
		s.claim("immediate", "spec: {storageClassName: $site-now}")
		s.bound("immediate")
	})
	feature("every node", func(s *site) {
		s.claim("everywhere", `{metadata: {annotations: {csi-node-provisioner.io/every-node: "true"}}, spec: {storageClassName: $site-now}}`)
		s.remove("everywhere", a, b)
	})
	feature("secrets and attributes", func(s *site) { testSecrets(s, b) })
	feature("clone and restore", func(s *site) { testCopies(s, a, b) })
}

func (s *site) needAttributes() {
	if !cluster.AtLeast("1.34") {
		s.t.Skip("VolumeAttributesClass needs Kubernetes 1.34")
	}
}

func testSecrets(s *site, n *node) {
	s.needAttributes()
	s.apply("{apiVersion: v1, kind: Secret, metadata: {name: key, namespace: $site}, stringData: {key: value}}")
	s.apply("{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: $site}, driverName: $driver, parameters: {iops: high}}")
	s.claim("secret", on(n.name)+"spec: {storageClassName: $site-secret, volumeAttributesClassName: $site}")
	s.remove("secret", n)
	if !slices.ContainsFunc(driver.Calls[*csi.CreateVolumeRequest](n.driver), func(r *csi.CreateVolumeRequest) bool {
		return r.GetSecrets()["key"] == "value" && r.GetMutableParameters()["iops"] == "high"
	}) {
		s.t.Error("the driver did not get the Secret and the attributes")
	}
}

// testCopies sends each copy to the wrong node, for the coordinator to correct.
func testCopies(s *site, home, wrong *node) {
	s.claim("source", on(home.name))
	s.bound("source", home)
	s.claim("clone", on(wrong.name)+"spec: {dataSource: {kind: PersistentVolumeClaim, name: source}}")

	s.startSnapshotter(home)
	s.apply(snapshotOf("source"))
	s.claim("restored", on(wrong.name)+"spec: {dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: snapshot}}")

	s.bound("clone", home)
	s.bound("restored", home)
	eventually(s.t, func() error {
		finalizers := kubectl(s.t, "", "-n", s.name, "get", "volumesnapshot/snapshot", "-o=jsonpath={.metadata.finalizers}")
		return expect(nil, !strings.Contains(finalizers, "provisioner."), "the snapshot still has %s", finalizers)
	})
	kubectl(s.t, "", "-n", s.name, "delete", "volumesnapshot/snapshot", "--timeout", patience.String())
	eventually(s.t, func() error {
		return expect(nil, len(home.driver.Snapshots()) == 0, "the driver still has the snapshot")
	})
	s.remove("source", home)
}

func snapshotOf(claim string) string {
	return `
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: snapshot, namespace: $site}
spec: {volumeSnapshotClassName: $site, source: {persistentVolumeClaimName: ` + claim + `}}
`
}

// capacity is an object of the main class. Without a node it is external-provisioner's.
func capacity(name, managedBy, node string) string {
	annotations := "{}"
	if node != "" {
		annotations = "{" + publisher + ": " + node + "}"
	}
	return fmt.Sprintf(`
apiVersion: storage.k8s.io/v1
kind: CSIStorageCapacity
metadata:
  name: %s
  namespace: $site
  labels: {csi.storage.k8s.io/drivername: $driver, csi.storage.k8s.io/managed-by: %s}
  annotations: %s
storageClassName: $site
capacity: 1Gi
`, name, managedBy, annotations)
}

// TestFailures has nodes fill up, die and vanish under the chart's accounts and policy.
func TestFailures(t *testing.T) {
	t.Parallel()
	s := newSite(t, "failures")
	s.install(`
coordinator: {deleteOnNodeLoss: true}
storageClasses: [{name: $site, annotations: {csi-node-provisioner.io/on-node-loss: delete}}]
`)
	// A name of this length has a managed-by label of the third kind.
	full, doomed := s.addNode("failures-full"+strings.Repeat(".x", 17)), s.addNode("failures-doomed")
	s.startCoordinator()
	survivor, victim := s.startSidecar(full), s.startSidecar(doomed)
	requireEveryPermission(t, survivor)

	full.driver.Inject("CreateVolume", driver.Fault{Code: codes.ResourceExhausted})
	s.claim("refused", on(full.name))
	s.released("refused")
	s.awaitCapacity(1, publishedBy(full.name))

	s.claim("lost", on(doomed.name))
	pv := s.bound("lost", doomed)
	victim.Kill()
	s.claim("stranded", on(doomed.name))
	s.released("stranded")
	s.awaitLabel(doomed.name, readyPrefix+s.driver, "")
	s.awaitCapacity(0, publishedBy(doomed.name))

	must(t, s.DeleteNode(t.Context(), doomed.name))
	s.consume("lost")
	s.awaitVolumeGone(pv)
	eventually(t, func() error {
		claims, err := s.Client.CoreV1().PersistentVolumeClaims(s.name).List(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=lost"})
		return expect(err, len(claims.Items) == 0, "the lost node's claim is still there")
	})

	must(t, survivor.Stop(t.Context()))
	s.awaitLabel(full.name, readyPrefix+s.driver, "")
}

func TestLeasesHaveThePriorityOfNodeHeartbeats(t *testing.T) {
	t.Parallel()
	s := newSite(t, "flow")
	s.install("storageClasses: []")
	schema, err := s.Client.FlowcontrolV1().FlowSchemas().Get(t.Context(), s.name+"-leases", metav1.GetOptions{})
	must(t, err)
	for _, component := range []string{"sidecar", "coordinator"} {
		config, err := s.ServiceAccountConfig(t.Context(), s.name, s.name+"-"+component, nil)
		must(t, err)
		client, err := rest.HTTPClientFor(config)
		must(t, err)
		must(t, wait.PollUntilContextTimeout(t.Context(), 100*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
			request, err := http.NewRequestWithContext(ctx, http.MethodGet, config.Host+"/apis/coordination.k8s.io/v1/namespaces/"+s.name+"/leases/any", nil)
			if err != nil {
				return false, err
			}
			response, err := client.Do(request)
			if err != nil {
				return false, err
			}
			return response.Header.Get(flowcontrolv1.ResponseHeaderMatchedFlowSchemaUID) == string(schema.UID), response.Body.Close()
		}))
	}
}
