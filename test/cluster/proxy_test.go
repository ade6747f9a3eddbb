package cluster_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// moment is how long a test looks for something that must not happen.
const moment = 200 * time.Millisecond

// proxied is a client of config maps behind its own proxy.
type proxied struct {
	*cluster.Proxy
	api typedcorev1.ConfigMapInterface
}

func startProxied(t *testing.T, c *cluster.Cluster) proxied {
	proxy, err := c.StartProxy(c.Config)
	must(t, err)
	return proxied{Proxy: proxy, api: typedcorev1.NewForConfigOrDie(proxy.Config).ConfigMaps("default")}
}

func (p proxied) create(ctx context.Context, name string) error {
	_, err := p.api.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	return err
}

func (p proxied) watch(t *testing.T, name string) <-chan watch.Event {
	w, err := p.api.Watch(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=" + name, ResourceVersion: "0"})
	must(t, err)
	t.Cleanup(w.Stop)
	return w.ResultChan()
}

func testProxyCut(t *testing.T, c *cluster.Cluster) {
	p := startProxied(t, c)
	events := p.watch(t, "cut")
	p.Cut()
	for range events {
		// The watch must end.
	}
	if p.create(t.Context(), "cut") == nil {
		t.Error("a write got through the cut")
	}
	must(t, p.Restore())
	must(t, p.create(t.Context(), "cut"))

	requests := p.Requests()
	if len(requests) != 2 || !requests[0].Watch || requests[1].Resource != "configmaps" || requests[1].Status != http.StatusCreated {
		t.Errorf("recorded %+v", requests)
	}
}

func testProxyHoldsWatches(t *testing.T, c *cluster.Cluster) {
	p := startProxied(t, c)
	release := p.HoldWatches("configmaps")
	events := p.watch(t, "held")
	must(t, p.create(t.Context(), "held"))
	select {
	case event := <-events:
		t.Fatalf("got %v during the hold", event)
	case <-time.After(moment):
	}
	release()
	if event := <-events; event.Type != watch.Added {
		t.Errorf("got %v after the hold", event)
	}
}

func testProxyIntercepts(t *testing.T, c *cluster.Cluster) {
	ctx, p, writes := t.Context(), startProxied(t, c), cluster.Writes("configmaps")

	p.Intercept(writes.First(1), cluster.Conflict)
	if err := p.create(ctx, "late"); !apierrors.IsConflict(err) {
		t.Errorf("got %v, want a conflict", err)
	}

	remove := p.Intercept(writes, cluster.Hang(nil))
	impatient, cancel := context.WithTimeout(ctx, moment)
	defer cancel()
	if err := p.create(impatient, "late"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the write to hang", err)
	}
	remove()

	handler, deliver := cluster.FailNowDeliverLate()
	p.Intercept(writes, handler)
	if err := p.create(ctx, "late"); !apierrors.IsTimeout(err) {
		t.Errorf("got %v, want a timeout", err)
	}
	// Created, rather than Conflict, also shows that no earlier write got through.
	if got := deliver(); !slices.Equal(got, []int{http.StatusCreated}) {
		t.Errorf("the late write got %v", got)
	}
}
