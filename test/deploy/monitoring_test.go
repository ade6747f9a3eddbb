package deploy

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const monitoring = "../../deploy/monitoring/"

type ruleFile struct {
	Groups []struct {
		Rules []struct {
			Alert, Expr string
			Annotations map[string]string
		}
	}
}

// A query has the text in which its labels are shown.
type query struct{ Expr, LegendFormat string }

func queries(t *testing.T) (all []query) {
	for _, rule := range decode[ruleFile](t, read(t, monitoring+"alerts.yaml")).Groups[0].Rules {
		all = append(all, query{rule.Expr, rule.Annotations["summary"]})
	}
	for _, panel := range decode[struct{ Panels []struct{ Targets []query } }](t, read(t, monitoring+"dashboard.json")).Panels {
		all = append(all, panel.Targets...)
	}
	return all
}

func TestAlerts(t *testing.T) {
	t.Parallel()
	tests := read(t, monitoring+"alerts_test.yaml")
	for _, rule := range decode[ruleFile](t, read(t, monitoring+"alerts.yaml")).Groups[0].Rules {
		if !strings.Contains(tests, `"`+rule.Alert+`"`) {
			t.Errorf("%s has no test", rule.Alert)
		}
		page, row, _ := strings.Cut(rule.Annotations["runbook"], "#")
		if !strings.Contains(read(t, "../../"+page), `<a id="`+row+`">`) {
			t.Errorf("%s has no row in %s", rule.Alert, page)
		}
	}
	_, err := run(t, "", tool(t, "promtool"), "test", "rules", monitoring+"alerts_test.yaml")
	must(t, err)
}

func TestQueriesParse(t *testing.T) {
	t.Parallel()
	var rules strings.Builder
	for i, q := range queries(t) {
		fmt.Fprintf(&rules, "{record: query%d, expr: %q},", i, strings.ReplaceAll(q.Expr, "$__rate_interval", "1m"))
	}
	path := filepath.Join(t.TempDir(), "rules.yaml")
	must(t, os.WriteFile(path, []byte("groups: [{name: all, rules: ["+rules.String()+"]}]"), 0o600))
	_, err := run(t, "", tool(t, "promtool"), "check", "rules", path)
	must(t, err)
}

func TestChartShipsMonitoring(t *testing.T) {
	t.Parallel()
	rendered, err := render(t, "x", "x", "monitoring: {podMonitor: true, prometheusRule: true}")
	must(t, err)
	shipped := decode[struct{ Spec ruleFile }](t, document(rendered, "PrometheusRule")).Spec
	if diff := cmp.Diff(*decode[ruleFile](t, read(t, monitoring+"alerts.yaml")), shipped); diff != "" {
		t.Errorf("the PrometheusRule differs from the alerts:\n%s", diff)
	}
	port := decode[struct {
		Spec struct{ PodMetricsEndpoints []struct{ Port string } }
	}](t, document(rendered, "PodMonitor")).Spec.PodMetricsEndpoints[0].Port
	for _, kind := range []string{"DaemonSet", "Deployment"} {
		if !strings.Contains(document(rendered, kind), "{name: "+port+", containerPort:") {
			t.Errorf("the %s has no port %s", kind, port)
		}
	}
}

// TestQueriesFindSeries also shows that the default values lack no permission for a sidecar.
func TestQueriesFindSeries(t *testing.T) {
	t.Parallel()
	s := newSite(t, "monitoring")
	s.install("sidecar: {extraArgs: [--heartbeat-interval=2s, --audit-interval=1s]}")
	n := s.addNode("monitoring-a")
	coordinator, sidecar := s.startCoordinator(), s.startSidecar(n)
	requireEveryPermission(t, sidecar)

	// Some series exist only once there is something to count.
	s.claim("deleted", on(n.name))
	s.remove("deleted", n)
	s.claim("missing", on(n.name))
	must(t, n.driver.DropVolume(n.volume(s.bound("missing", n)).ID))
	_, err := n.driver.AddVolume(driver.Volume{Name: "orphan", Bytes: gi})
	must(t, err)
	kubectl(t, "", "annotate", "storageclass", s.name, "csi-node-provisioner.io/on-drain=hold")
	kubectl(t, "", "cordon", n.name)

	all := queries(t)
	// No kubelet runs the node's blocker, which the coordinator waits a minute for.
	eventuallyWithin(t, time.Minute+patience, func() error {
		ofSidecar, err1 := sidecar.Get(t.Context(), "/metrics")
		ofCoordinator, err2 := coordinator.Get(t.Context(), "/metrics")
		errs := errors.Join(err1, err2)
		for _, q := range all {
			errs = errors.Join(errs, q.findSeries(ofSidecar+ofCoordinator))
		}
		return errs
	})
}

var (
	// Every metric has an underscore, and of the other words only functions and labels do.
	metricPattern = regexp.MustCompile(`\b([a-z]+_\w+)(?:[^\w(]|$)`)
	notMetrics    = regexp.MustCompile(`\{.*?\}|\[.*?\]|by \(.*?\)`)
	labelPattern  = regexp.MustCompile(`(\w+)(?:=|!=|=~|!~)"|by \((.*?)\)|\{\{(\w+)\}\}|\$labels\.(\w+)`)
)

func labelsIn(text string) map[string]bool {
	labels := map[string]bool{}
	for _, match := range labelPattern.FindAllStringSubmatch(text, -1) {
		for label := range strings.SplitSeq(strings.Join(match[1:], ""), ", ") {
			labels[label] = true
		}
	}
	return labels
}

// findSeries checks that each metric of the query is exported, with each label that it uses.
func (q query) findSeries(exported string) error {
	metrics := metricPattern.FindAllStringSubmatch(notMetrics.ReplaceAllString(q.Expr, " "), -1)
	errs := expect(nil, len(metrics) > 0, "no metric in %s", q.Expr)
	for _, metric := range metrics {
		series := regexp.MustCompile(`(?m)^` + metric[1] + `[{ ].*`).FindString(exported)
		// Prometheus adds these two.
		has := labelsIn(series + ` job="",instance=""`)
		lacking := slices.DeleteFunc(slices.Collect(maps.Keys(labelsIn(q.Expr+q.LegendFormat))), func(label string) bool { return has[label] })
		errs = errors.Join(errs, expect(nil, series != "" && len(lacking) == 0, "%s: no series %s with labels %v", q.Expr, metric[1], lacking))
	}
	return errs
}
