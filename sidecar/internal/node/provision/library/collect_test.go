package library

import (
	"context"
	"runtime"
	"testing"
	"time"
	"weak"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/driver"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// A sidecar starts over when its driver changes, and the library's event broadcaster outlives each run.
func TestCachesAreCollectedOnceRunHasReturned(t *testing.T) {
	api := fake.NewSimpleClientset()
	local := state.New(state.Options{API: api, Watch: api, Driver: &driver.Driver{}})
	claims, volumes := weak.Make(local.Claims), weak.Make(local.Volumes)

	ended, end := context.WithCancel(t.Context())
	end()
	New(klog.Background(), Options{Local: local, EventAPI: api.CoreV1(), Registry: prometheus.NewRegistry(), Workers: 1}).Run(ended)

	err := wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, 10*time.Second, true, func(context.Context) (bool, error) {
		runtime.GC()
		return claims.Value() == nil && volumes.Value() == nil, nil
	})
	if err != nil {
		t.Error("the node's caches are still in memory")
	}
}
