package move

import (
	"net/http"
	"net/http/httptest"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
)

func TestDryRunEvictionSaysSoInTheQuery(t *testing.T) {
	queries := make(chan string, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { queries <- r.URL.RawQuery }))
	defer server.Close()
	c := liveCluster{Live: client.Live{API: typedcorev1.NewForConfigOrDie(&rest.Config{Host: server.URL})}}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db"}}
	for dryRun, want := range map[bool]string{true: "dryRun=All", false: ""} {
		if err := c.Evict(t.Context(), pod, dryRun); err != nil {
			t.Fatal(err)
		}
		if got := <-queries; got != want {
			t.Errorf("with dryRun %t, the query is %q", dryRun, got)
		}
	}
}
