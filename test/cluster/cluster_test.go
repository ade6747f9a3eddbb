package cluster_test

import (
	"os"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

var longestName = strings.Repeat("n", 253)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// TestCluster shares one control plane, as starting it is most of the cost.
func TestCluster(t *testing.T) {
	if testing.Short() {
		t.Skip("starts a control plane")
	}
	c, err := cluster.Start(t.Context(), cluster.Options{})
	must(t, err)
	t.Cleanup(func() { must(t, c.Stop()) })
	must(t, c.AddNode(t.Context(), longestName, nil))

	for _, test := range []struct {
		name string
		run  func(*testing.T, *cluster.Cluster)
	}{
		{"registration", testRegistration},
		{"pod-bound token", testPodBoundToken},
		{"driver process", testDriverProcess},
		{"proxy cut", testProxyCut},
		{"proxy holds watches", testProxyHoldsWatches},
		{"proxy intercepts", testProxyIntercepts},
		{"snapshot API survives a restart", testSnapshotAPISurvivesRestart},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, c) })
	}

	must(t, c.Stop())
	_, exited := c.APIServer.ExitCode()
	if _, err := os.Stat(c.Dir); err == nil || !exited {
		t.Error("Stop left files or processes behind")
	}
}

func testRegistration(t *testing.T, c *cluster.Cluster) {
	ctx := t.Context()
	check := func(wantDrivers int, wantIDs string) {
		t.Helper()
		node, err := c.Client.CoreV1().Nodes().Get(ctx, longestName, metav1.GetOptions{})
		must(t, err)
		csiNode, err := c.Client.StorageV1().CSINodes().Get(ctx, longestName, metav1.GetOptions{})
		must(t, err)
		ids := node.Annotations["csi.volume.kubernetes.io/nodeid"]
		if len(csiNode.Spec.Drivers) != wantDrivers || ids != wantIDs || node.Labels["rack"] != "1" {
			t.Errorf("drivers %v, IDs %q, labels %v", csiNode.Spec.Drivers, ids, node.Labels)
		}
	}
	must(t, c.Register(ctx, longestName, "d", "old", map[string]string{"rack": "1"}))
	must(t, c.Register(ctx, longestName, "d", "new", map[string]string{"rack": "1"}))
	check(1, `{"d":"new"}`)
	must(t, c.Unregister(ctx, longestName, "d"))
	check(0, "")
}

func testPodBoundToken(t *testing.T, c *cluster.Cluster) {
	ctx := t.Context()
	must(t, c.Apply(ctx, `
# Empty documents are skipped.
---
apiVersion: v1
kind: Pod
metadata: {name: sidecar}
spec:
  nodeName: `+longestName+`
  containers: [{name: main, image: none}]
`))
	pod, err := c.Client.CoreV1().Pods("default").Get(ctx, "sidecar", metav1.GetOptions{})
	must(t, err)
	config, err := c.ServiceAccountConfig(ctx, "default", "default", pod)
	must(t, err)
	proxy, err := c.StartProxy(config)
	must(t, err)
	client := kubernetes.NewForConfigOrDie(proxy.Config)

	self, err := client.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	must(t, err)
	if user := self.Status.UserInfo; !slices.Contains(user.Extra["authentication.kubernetes.io/node-name"], longestName) {
		t.Errorf("the token does not name the node: %v", user)
	}
	if _, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{}); !apierrors.IsForbidden(err) {
		t.Errorf("got %v, want RBAC to forbid it", err)
	}
}

func testDriverProcess(t *testing.T, c *cluster.Cluster) {
	ctx := t.Context()
	d, err := c.StartDriver(ctx, driver.Config{Name: "d", NodeID: longestName})
	must(t, err)
	must(t, d.Restart())
	must(t, d.AwaitListening(ctx))
	must(t, d.Freeze())
	must(t, d.Stop(ctx))
	if code, _ := d.ExitCode(); code != 0 {
		t.Errorf("exited with %d:\n%s", code, d.Log())
	}
}

func testSnapshotAPISurvivesRestart(t *testing.T, c *cluster.Cluster) {
	must(t, c.InstallSnapshotCRDs(t.Context()))
	must(t, c.RestartAPIServer(t.Context()))
	must(t, c.Apply(t.Context(), `
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata: {name: local}
driver: d
deletionPolicy: Delete
`))
}
