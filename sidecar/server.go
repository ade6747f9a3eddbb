package sidecar

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	_ "net/http/pprof" // It registers its handlers on the default mux.
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/component-base/metrics/legacyregistry"
	_ "k8s.io/component-base/metrics/prometheus/workqueue" // Workqueues have only a global registry.
	"k8s.io/klog/v2"
)

// A server answers probes and scrapes, from before the driver is found until the work is drained.
type server struct {
	config Config
	state  atomic.Pointer[serverState]
}

type serverState struct {
	metrics prometheus.Gatherers
	// unready says what the process is waiting for, or returns "".
	unready func() string
}

// waitingFor says why the process is not ready.
func (s *server) waitingFor(what string) {
	s.show(func() string { return "waiting for " + what })
}

func (s *server) show(unready func() string, metrics ...prometheus.Gatherer) {
	s.state.Store(&serverState{metrics: append(metrics, legacyregistry.DefaultGatherer), unready: unready})
}

// serving calls run with a server that listens, if one is configured, until run returns.
func serving(ctx context.Context, config Config, run func(*server) error) error {
	s := &server{config: config}
	s.waitingFor("the API server")
	if config.HTTPEndpoint == "" {
		return run(s)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", config.HTTPEndpoint)
	if err != nil {
		return fmt.Errorf("--http-endpoint: %w", err)
	}
	httpServer := &http.Server{Handler: s, ReadHeaderTimeout: 10 * time.Second}
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		if err := httpServer.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			klog.FromContext(ctx).Error(err, "The HTTP server stopped")
		}
	}()
	err = errors.Join(run(s), httpServer.Close())
	<-stopped
	return err
}

// ServeHTTP compares paths itself, since a mux would read --metrics-path as a pattern.
func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	state := s.state.Load()
	switch path := r.URL.Path; {
	case path == s.config.MetricsPath:
		promhttp.HandlerFor(state.metrics, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}).ServeHTTP(w, r)
	// Restarting the sidecar mends neither its driver nor the API server, so it is always alive.
	case path == "/healthz", path == "/healthz/leader-election", path == "/readyz" && state.unready() == "":
		_, _ = fmt.Fprintln(w, "ok") // The client has gone.
	case path == "/readyz":
		http.Error(w, state.unready(), http.StatusServiceUnavailable)
	case s.config.EnablePprof && strings.HasPrefix(path, "/debug/pprof/"):
		http.DefaultServeMux.ServeHTTP(w, r)
	default:
		http.NotFound(w, r)
	}
}
