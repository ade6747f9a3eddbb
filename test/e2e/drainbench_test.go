package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// addHeldNode adds a managed node that is being removed, with a volume and its pod, and no sidecar or kubelet.
func (w *world) addHeldNode(name string) {
	w.check(w.control.AddNode(w.ctx, name, map[string]string{"eks.amazonaws.com/nodegroup": "pool"},
		corev1.Taint{Key: "karpenter.sh/disrupted", Effect: corev1.TaintEffectNoSchedule}))
	w.apply(`---
apiVersion: v1
kind: PersistentVolume
metadata: {name: %s}
spec:
  storageClassName: WORLD
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  csi: {driver: DRIVER, volumeHandle: %[1]s}
  claimRef: {namespace: WORLD, name: %[1]s}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [%[1]s]}]}]}}
`, name)
	w.claim(name, "1Gi", func(c *pvc) { c.Spec.VolumeName = name })
	w.pod(name, name, func(spec *corev1.PodSpec) { spec.NodeName = name })
}

// BenchmarkHeldNodes counts the coordinator's requests once every node has its blocker, and times the webhook's refusals.
func BenchmarkHeldNodes(b *testing.B) {
	w := withMoves(worldFor(b))
	w.withWebhook()
	w.class()
	added := 0
	for _, nodes := range []int{100, 1000} {
		for ; added < nodes; added++ {
			w.addHeldNode(fmt.Sprint("node-", added))
		}
		w.poll(10*patience, func() bool { return len(w.idlePods("blocker")) == nodes })
		for _, pod := range w.idlePods("blocker") {
			running := []byte(`{"status": {"phase": "Running"}}`)
			must(w.api.CoreV1().Pods(w.name).Patch(w.ctx, pod.Name, types.MergePatchType, running, metav1.PatchOptions{}, "status"))(w.world)
		}
		w.awaitHeldBy(nodes)

		b.Run(fmt.Sprint(nodes), func(b *testing.B) {
			const window = 30 * time.Second
			before := w.requestsBesidesEvents()
			<-time.After(window)
			b.ReportMetric(float64(w.requestsBesidesEvents()-before)/window.Minutes(), "requests/min")
			b.ReportMetric(w.slowestReviews(nodes).Seconds()*1000, "p99-ms")
			b.ReportMetric(0, "ns/op")
		})
	}
}

// awaitHeldBy waits until so many nodes have the autoscalers' annotations, and their claims are bound.
func (w *world) awaitHeldBy(nodes int) {
	w.poll(10*patience, func() bool {
		marked := slices.DeleteFunc(must(w.api.CoreV1().Nodes().List(w.ctx, metav1.ListOptions{}))(w).Items,
			func(n corev1.Node) bool { return n.Annotations["karpenter.sh/do-not-disrupt"] == "" })
		return len(marked) == nodes && w.isBound(fmt.Sprint("node-", nodes-1))
	})
}

// requestsBesidesEvents leaves those out as every node here is being drained.
func (w *moveWorld) requestsBesidesEvents() (count int) {
	for _, request := range w.proxy.Requests() {
		if request.Resource != "events" {
			count++
		}
	}
	return count
}

// slowestReviews returns the 99th percentile of the time that the webhook takes to refuse an eviction.
func (w *moveWorld) slowestReviews(nodes int) time.Duration {
	config := must(w.api.AdmissionregistrationV1().ValidatingWebhookConfigurations().Get(w.ctx, w.name, metav1.GetOptions{}))(w.world)
	endpoint, roots := config.Webhooks[0].ClientConfig, x509.NewCertPool()
	roots.AppendCertsFromPEM(endpoint.CABundle)
	caller := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
	var times []time.Duration
	for n := range 2000 {
		review := fmt.Sprintf(`{"request": {"uid": "u", "namespace": %q, "name": "node-%d", "dryRun": true, "object": {}}}`, w.name, n%nodes)
		began := time.Now()
		reply, err := caller.Post(*endpoint.URL, "application/json", strings.NewReader(review))
		w.check(err)
		answer := must(io.ReadAll(reply.Body))(w.world)
		w.check(reply.Body.Close())
		times = append(times, time.Since(began))
		w.contains(string(answer), "is held for")
	}
	slices.Sort(times)
	return times[len(times)*99/100]
}
