package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func TestSidecarLeavesASilentAPIServerBeforeItCountsAsDead(t *testing.T) {
	w := newWorld(t, "--heartbeat-interval=6s")
	w.class()
	leader, a := w.node("leader", "10Gi"), w.node("a", "10Gi", follower)
	w.bind("before", a)

	// The server behind the present connection answers nothing more. A new connection reaches another.
	var silent atomic.Pointer[string]
	a.proxy.Intercept(func(r *http.Request) bool {
		silent.CompareAndSwap(nil, &r.RemoteAddr)
		return *silent.Load() == r.RemoteAddr
	}, cluster.Hang(nil))
	w.eventually("a request to hang", func() bool { return silent.Load() != nil })
	hung := time.Now()
	w.eventually("a heartbeat over a new connection", func() bool {
		return slices.ContainsFunc(a.writes("leases"), func(r cluster.Request) bool { return r.Time.After(hung) && r.Status == http.StatusOK })
	})
	w.bind("after", a)
	equal(w, "withdrawals", strings.Contains(leader.sidecar.Log(), "Withdrawing"), false)
}

// This has a control plane of its own, as it takes it back in time.
func TestSidecarListsAgainAfterEtcdIsRestored(t *testing.T) {
	t.Parallel()
	w := &world{TB: t, ctx: t.Context(), name: metav1.NamespaceDefault, driver: "restored.example.com", logs: map[string]*cluster.Process{}}
	own := must(cluster.Start(w.ctx, cluster.Options{NoScheduler: true}))(w)
	defer func() { w.check(own.Stop()) }()
	w.api = own.Client
	w.class()
	config := driver.Config{Name: w.driver, NodeID: "a", Pools: map[string]int64{driver.DefaultPool: bytesOf("10Gi")}, NoSync: true}
	disk := must(own.StartDriver(w.ctx, config))(w)
	w.check(errors.Join(own.AddNode(w.ctx, "a", nil), own.Register(w.ctx, "a", w.driver, "a", nil)))
	restore := must(own.BackUpEtcd(w.ctx))(w)

	// The sidecar's watches get far ahead of the backup.
	w.inParallel(1500, func(i int) {
		must(w.api.CoreV1().ConfigMaps(w.name).Create(w.ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("filler", i)}}, metav1.CreateOptions{}))(w)
	})
	sidecar := must(own.StartSidecar(w.ctx, cluster.SidecarOptions{Binary: binary, Node: "a", Socket: disk.Socket, Args: []string{"--heartbeat-interval=1h"}}))(w)
	w.claim("before", "1Gi", note(selectedNode, "a"))
	w.awaitBound("before")
	// A write that meets the server's end breaks the connection, and its watches then list again without resuming.
	w.eventually("the coordinator to annotate the node", func() bool {
		return must(w.api.CoreV1().Nodes().Get(w.ctx, "a", metav1.GetOptions{}))(w).Annotations[doNotDisrupt] == "true"
	})

	w.check(restore())
	w.claim("after", "1Gi", note(selectedNode, "a"))
	w.awaitBound("after")
	w.contains(sidecar.Log(), "resource version has gone back")
	equal(w, "volumes, of which the first has lost its PV", len(must(disk.Volumes())(w)), 2)
}
