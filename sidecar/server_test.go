package sidecar

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
)

func expectAnswer(t *testing.T, s *server, path string, code int, says string) {
	t.Helper()
	answer := httptest.NewRecorder()
	s.routes().ServeHTTP(answer, httptest.NewRequest(http.MethodGet, (&url.URL{Path: path}).String(), nil))
	if answer.Code != code || !strings.Contains(answer.Body.String(), says) {
		t.Errorf("%s answers %d %.80q, want %d %q", path, answer.Code, answer.Body, code, says)
	}
}

func TestServerIsAliveBeforeItIsReady(t *testing.T) {
	s := &server{config: DefaultConfig()}
	s.waitingFor("the driver")
	expectAnswer(t, s, "/healthz", http.StatusOK, "ok")
	expectAnswer(t, s, "/healthz/leader-election", http.StatusOK, "ok")
	expectAnswer(t, s, "/readyz", http.StatusServiceUnavailable, "waiting for the driver")
	s.show(func() string { return "" })
	expectAnswer(t, s, "/readyz", http.StatusOK, "ok")
}

func TestProfilesAreServedOnlyIfAskedFor(t *testing.T) {
	s := &server{config: DefaultConfig()}
	expectAnswer(t, s, "/debug/pprof/", http.StatusNotFound, "")
	s.config.EnablePprof = true
	expectAnswer(t, s, "/debug/pprof/", http.StatusOK, "goroutine")
}

func TestMetricsPathIsNoPattern(t *testing.T) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.NewGauge(prometheus.GaugeOpts{Name: "sample"}))
	for _, path := range []string{"/metrics", "/", "/stats/", "/{stats}", "/{rest...}", "/{", "/a b", "/100%", "/a%2Fb", "/healthz/"} {
		s := &server{config: validConfig()}
		s.config.MetricsPath = path
		if err := s.config.validateSidecar(); err != nil {
			t.Error(err)
		}
		s.show(func() string { return "" }, registry)
		expectAnswer(t, s, path, http.StatusOK, "sample 0")
		expectAnswer(t, s, path+"x", http.StatusNotFound, "")
	}
}
