package sidecar

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	_ "net/http/pprof" // It registers its handlers on the default mux.
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/component-base/metrics/legacyregistry"
	_ "k8s.io/component-base/metrics/prometheus/workqueue" // Workqueues have only a global registry.
	"k8s.io/klog/v2"
)

// The routes beside that of the metrics.
const (
	livePath = "/healthz"
	// electionPath is what the manifests of external-provisioner probe.
	electionPath = "/healthz/leader-election"
	readyPath    = "/readyz"
	pprofPrefix  = "/debug/pprof/"
)

// checkMetricsPath says why the metrics cannot be served at their path.
func checkMetricsPath(c Config) error {
	clean := path.Clean(c.MetricsPath)
	switch {
	case slices.Contains([]string{livePath, electionPath, readyPath}, c.MetricsPath):
		return errors.New("that is the path of a probe")
	case c.EnablePprof && strings.HasPrefix(c.MetricsPath, pprofPrefix):
		return errors.New("--enable-pprof serves profiles there")
	case c.MetricsPath != clean && c.MetricsPath != strings.TrimSuffix(clean, "/")+"/":
		return fmt.Errorf("requests for that are redirected to %q", clean)
	}
	return nil
}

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
func serving(ctx context.Context, config Config, run func(context.Context, *server) error) error {
	s := &server{config: config}
	s.waitingFor("the API server")
	if config.HTTPEndpoint == "" {
		return run(ctx, s)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", config.HTTPEndpoint)
	if err != nil {
		return fmt.Errorf("--http-endpoint: %w", err)
	}
	httpServer := &http.Server{Handler: s.routes(), ReadHeaderTimeout: 10 * time.Second}
	var listening sync.WaitGroup
	listening.Go(func() {
		if err := httpServer.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			klog.FromContext(ctx).Error(err, "The HTTP server stopped")
		}
	})
	runErr := run(ctx, s)
	closeErr := httpServer.Close()
	listening.Wait()
	return errors.Join(runErr, closeErr)
}

func (s *server) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc(literalPattern(s.config.MetricsPath), s.serveMetrics)
	// Restarting the sidecar mends neither its driver nor the API server, so it is always alive.
	mux.HandleFunc(livePath, serveOK)
	mux.HandleFunc(electionPath, serveOK)
	mux.HandleFunc(readyPath, s.serveReadiness)
	if s.config.EnablePprof {
		mux.Handle(pprofPrefix, http.DefaultServeMux)
	}
	return mux
}

// literalPattern returns the pattern that matches one path alone, whatever characters it has.
func literalPattern(literal string) string {
	pattern := (&url.URL{Path: literal}).EscapedPath()
	if strings.HasSuffix(pattern, "/") {
		pattern += "{$}"
	}
	return pattern
}

func (s *server) serveMetrics(w http.ResponseWriter, r *http.Request) {
	options := promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}
	promhttp.HandlerFor(s.state.Load().metrics, options).ServeHTTP(w, r)
}

func (s *server) serveReadiness(w http.ResponseWriter, r *http.Request) {
	if why := s.state.Load().unready(); why != "" {
		http.Error(w, why, http.StatusServiceUnavailable)
		return
	}
	serveOK(w, r)
}

func serveOK(w http.ResponseWriter, _ *http.Request) {
	_, _ = fmt.Fprintln(w, "ok") // The client has gone.
}
