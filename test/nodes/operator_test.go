//go:build nodes

package nodes

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
)

// operatorNeeds name CloudNativePG's manager, the manifest of the same release, and the directory of PostgreSQL's programs.
var operatorNeeds = []string{"CNPG", "CNPG_MANIFEST", "POSTGRES"}

const operatorImage = "localhost/cloudnative-pg:test"

func prepareOperator(_ context.Context, _, contents string) ([]standIn, error) {
	if !allSet(operatorNeeds...) {
		return nil, nil
	}
	err := copyProgramAs(os.Getenv("CNPG"), filepath.Join(contents, "operator", "manager_"+runtime.GOARCH))
	return []standIn{{"cloudnative-pg", operatorImage}, {"postgres", "localhost/postgres:15"}}, err
}

// A database is a Cluster of CloudNativePG's, under load.
type database struct {
	*lab
	instances int
	// env leads PostgreSQL's programs to the primary's Service.
	env   []string
	acked ledger
}

func startDatabase(t *testing.T, instances int, otherNodes ...string) *database {
	if !allSet(operatorNeeds...) {
		t.Skipf("it needs %v", operatorNeeds)
	}
	d := &database{lab: startLab(t, otherNodes...), instances: instances}
	d.installOperator(t)
	manifest, err := os.ReadFile("testdata/cloudnative-pg.yaml")
	check(t, err)
	eventually(t, "the operator admits the Cluster", func() error {
		return d.Apply(t.Context(), strings.Replace(string(manifest), "INSTANCES", fmt.Sprint(instances), 1))
	})
	d.awaitHealthy(t)
	secret, err := d.Client.CoreV1().Secrets(metav1.NamespaceDefault).Get(t.Context(), "pg-app", metav1.GetOptions{})
	check(t, err)
	host := d.must(t, "get", "service", "pg-rw", "--output=jsonpath={.spec.clusterIP}")
	d.env = []string{"PGHOST=" + host, "PGUSER=app", "PGPASSWORD=" + string(secret.Data["password"]), "PGCONNECT_TIMEOUT=2"}
	_, err = d.run(t.Context(), "pgbench", "--initialize", "--scale=10", "--quiet")
	check(t, err)
	_, err = d.run(t.Context(), "psql", "--command=create table acked (line text)")
	check(t, err)
	d.startLoad(t)
	return d
}

func (l *lab) installOperator(t *testing.T) {
	published, err := os.ReadFile(os.Getenv("CNPG_MANIFEST"))
	check(t, err)
	local := regexp.MustCompile(`\S+/cloudnative-pg/cloudnative-pg:\S+`).ReplaceAllString(string(published), operatorImage)
	path := filepath.Join(t.TempDir(), "operator.yaml")
	check(t, os.WriteFile(path, []byte(strings.ReplaceAll(local, "imagePullPolicy: Always", "imagePullPolicy: Never")), 0o600))
	l.must(t, "apply", "--server-side", "--filename", path)
	l.must(t, "--namespace=cnpg-system", "rollout", "status", "deployment/cnpg-controller-manager")
}

func (d *database) run(ctx context.Context, program string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, filepath.Join(os.Getenv("POSTGRES"), program), args...)
	cmd.Env = d.env
	return output(cmd)
}

// startLoad runs pgbench, and beside it a client whose acknowledged rows are counted. Both connect again and again.
func (d *database) startLoad(t *testing.T) {
	var clients sync.WaitGroup
	t.Cleanup(clients.Wait)
	clients.Go(func() {
		wait.UntilWithContext(t.Context(), func(ctx context.Context) {
			_, _ = d.run(ctx, "pgbench", "--no-vacuum", "--client=2", "--rate=100", "--time=2") // It fails while there is no primary.
		}, pollInterval)
	})
	clients.Go(func() {
		wait.UntilWithContext(t.Context(), func(ctx context.Context) {
			line := time.Now().Format(time.StampMicro)
			if _, err := d.run(ctx, "psql", "--command=insert into acked values ('"+line+"')"); err == nil {
				d.acked.add(line)
			}
		}, pollInterval)
	})
	d.acked.awaitWrite(t)
}

func (d *database) status(t *testing.T, field string) string {
	return d.must(t, "get", "cluster.postgresql.cnpg.io/pg", "--output=jsonpath={.status."+field+"}")
}

func (d *database) awaitHealthy(t *testing.T) {
	t.Helper()
	eventuallyWithin(t, 2*patience, "every instance is ready", func() error {
		pods, err := d.pods().List(t.Context(), metav1.ListOptions{LabelSelector: "cnpg.io/podRole=instance"})
		if err != nil {
			return err
		}
		ready := 0
		for _, pod := range pods.Items {
			if isReady(&pod) {
				ready++
			}
		}
		if ready != d.instances {
			return fmt.Errorf("%d are", ready)
		}
		if phase := d.status(t, "phase"); !strings.Contains(phase, "healthy") {
			return errors.New(phase)
		}
		return nil
	})
}

// nodeOfPrimary is for a healthy database.
func (d *database) nodeOfPrimary(t *testing.T) string {
	return d.awaitRunning(t, d.status(t, "currentPrimary")).Spec.NodeName
}

// drain drains a node, calls meanwhile, and checks that the instances have left with their claims and every write.
func (d *database) drain(t *testing.T, node string, meanwhile func()) {
	claims := func() string {
		return d.must(t, "get", "persistentvolumeclaims", "--output=jsonpath={.items[*].metadata.uid}")
	}
	before, started := claims(), time.Now()
	d.acked.startTiming()
	// The operator gives its pods an emptyDir, so they need this flag with any storage.
	drain := d.drainCommand(t.Context(), t, node, "--delete-emptydir-data")
	var log strings.Builder
	drain.Stdout, drain.Stderr = &log, &log
	check(t, drain.Start())
	meanwhile()
	if err := drain.Wait(); err != nil {
		t.Fatalf("%v:\n%s", err, &log)
	}
	took := time.Since(started)
	if left, err := os.ReadDir(d.machines[node].path("/var/lib/testdriver/volumes")); err != nil || len(left) > 0 {
		t.Errorf("The drain returned while %s had %v: %v", node, left, err)
	}
	d.awaitHealthy(t)
	lines := d.acked.awaitWrite(t)
	stored, err := d.run(t.Context(), "psql", "--tuples-only", "--command=select line from acked")
	check(t, err)
	_, gap := d.acked.read()
	t.Logf("The drain of %s took %s. The longest gap between %d writes was %s.", node, took.Round(time.Second), len(lines), gap.Round(100*time.Millisecond))
	if lost := slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(stored, line) }); len(lost) > 0 {
		t.Errorf("%d acknowledged writes are missing", len(lost))
	}
	if after := claims(); after != before {
		t.Errorf("An instance was cloned again: the claims were %s, and are %s", before, after)
	}
	d.must(t, "uncordon", node)
}

func TestCloudNativePGKeepsItsInstancesThroughDrains(t *testing.T) {
	d := startDatabase(t, 3, "node3")
	events := func(reason string) string {
		return d.must(t, "get", "events", "--field-selector=reason="+reason, "--output=name")
	}
	jobs := events("SuccessfulCreate")
	for _, node := range slices.Sorted(maps.Keys(d.machines)) {
		primary, hadPrimary := d.status(t, "currentPrimary"), d.nodeOfPrimary(t) == node
		d.drain(t, node, func() {})
		now := d.status(t, "currentPrimary")
		t.Logf("The primary was %s, and is %s.", primary, now)
		if switched := now != primary; switched != hadPrimary {
			t.Errorf("%s had the primary: %t", node, hadPrimary)
		}
	}
	if events("FailingOver") != "" || events("SwitchingOver") == "" {
		t.Error("The primary did not change by switchovers alone")
	}
	if events("SuccessfulCreate") != jobs {
		t.Error("The operator ran a Job, as it does to clone an instance")
	}
	t.Log(d.must(t, "--namespace", releaseNamespace, "get", "volumemoves"))
}

// The operator's budget never lets a lone primary be evicted.
func TestCloudNativePGWithOneInstanceMovesAsAdvised(t *testing.T) {
	d := startDatabase(t, 1)
	d.drain(t, d.nodeOfPrimary(t), func() {
		var advice []string
		eventually(t, "explain has a command", func() error {
			said := d.shell(t, "csi-node-provisioner explain pod/pg-1")
			if advice = regexp.MustCompile(`: (kubectl delete pod [^.]*)\.`).FindStringSubmatch(said); advice == nil {
				return errors.New(said)
			}
			return nil
		})
		d.shell(t, advice[1])
	})
	t.Log(d.must(t, "--namespace", releaseNamespace, "get", "volumemoves"))
}
