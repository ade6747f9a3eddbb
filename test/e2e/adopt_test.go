package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func (n *node) remembered() []string {
	return must(filepath.Glob(filepath.Join(n.journalDir(), "volumes", "*.json")))(n.w)
}

func (n *node) awaitRemembered(volumes ...string) {
	n.w.Helper()
	for _, volume := range volumes {
		n.w.eventually(n.name+" to remember "+volume, func() bool {
			return slices.Contains(n.remembered(), filepath.Join(n.journalDir(), "volumes", volume+".json"))
		})
	}
}

// recordOf returns what a node remembers of a PV, as compact JSON.
func (n *node) recordOf(volume string) string {
	var entry struct{ Record json.RawMessage }
	var record bytes.Buffer
	n.w.check(json.Unmarshal(must(os.ReadFile(filepath.Join(n.journalDir(), "volumes", volume+".json")))(n.w), &entry))
	n.w.check(json.Compact(&record, entry.Record))
	return record.String()
}

func (n *node) setRecord(volume, record string) {
	sealed := fmt.Appendf(nil, `{"version":1,"crc32":"%08x","record":%s}`, crc32.ChecksumIEEE([]byte(record)), record)
	n.w.check(os.WriteFile(filepath.Join(n.journalDir(), "volumes", volume+".json"), sealed, 0o600))
}

// copyTo starts a copy of a stopped node's disk under another name and topology value.
func (n *node) copyTo(name string, records bool, options ...nodeOption) *node {
	w := n.w
	w.Helper()
	next := w.bareNode(name, "10Gi", append(options, follower)...)
	w.check(os.RemoveAll(next.config.Dir))
	w.check(os.CopyFS(next.config.Dir, os.DirFS(n.config.Dir)))
	if records {
		// Links keep their birth time, as files on a disk that was moved do.
		w.check(exec.CommandContext(w.ctx, "cp", "-al", filepath.Dir(n.journalDir()), filepath.Dir(next.socket)).Run())
	}
	next.driver = must(driver.New(next.config))(w)
	next.start()
	next.awaitLabel(w.readyLabel(), true)
	w.eventually("a heartbeat", func() bool { return next.report() != "" })
	return next
}

// renamedTo deletes a Node, and brings its disk back under another name.
func (n *node) renamedTo(name string, records bool, options ...nodeOption) *node {
	n.w.Helper()
	n.powerOff()
	n.remove()
	return n.copyTo(name, records, options...)
}

func (w *world) adopt(n *node, args ...string) string {
	w.Helper()
	out, err := w.command(append([]string{"adopt", "node/" + n.name}, args...)...)
	if err != nil {
		w.Fatalf("adopt: %v\n%s", err, out)
	}
	return out
}

func (w *world) refusedAdoption(n *node, parts ...string) {
	w.Helper()
	w.awaitOutput([]string{"adopt", "node/" + n.name}, append(parts, "refused 1 of the volumes")...)
	if out, err := w.command("adopt", "node/"+n.name, "--yes"); err == nil {
		w.Errorf("adopt succeeded:\n%s", out)
	}
}

func TestRenamedNodeLosesNothingAndIsOfferedAdoption(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		records bool
		options []nodeOption
	}{
		"by its records": {records: true, options: []nodeOption{noListing}},
		"by ListVolumes": {},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "--coordinator=false", "--audit-interval=1s")
			w.class(expendable)
			setup, _ := w.startCoordinator("--rescue-grace=1s")
			old := w.node("old", "10Gi", c.options...)
			made, inherited := w.bind("made", old), w.legacy("inherited", old)
			old.awaitRemembered(made, inherited)
			claim := w.getClaim("made").UID

			w.check(setup.Stop(w.ctx))
			renamed := old.renamedTo("new", c.records, c.options...)
			w.eventually("the volumes to be reported", func() bool { return strings.Contains(renamed.report(), w.getPV(made).Spec.CSI.VolumeHandle) })
			w.startCoordinator(shortLoss)
			advice := "adopt node/" + renamed.name
			w.awaitEvent("made", "VolumeDisplaced", advice)
			w.awaitExplained("pvc/made", "VolumeDisplaced", advice)
			w.awaitOutput([]string{"status", "--driver", w.driver}, "Lost nodes", old.name, w.name+"/made", advice)
			w.throughout(aWhile, "the claims are bound", func() bool { return w.isBound("made") && w.isBound("inherited") })
			equal(w, "orphans", len(w.events(renamed.name, "VolumeOrphaned")), 0)

			before := w.getPV(made).UID
			w.contains(w.adopt(renamed), "replace", made, inherited, "add --yes")
			equal(w, "the PV's UID after the plan alone", w.getPV(made).UID, before)
			w.adopt(renamed, "--yes")
			equal(w, "the affinity", w.awaitBound("made").Spec.NodeAffinity, affinityTo(renamed))
			equal(w, "the claim's UID", w.getClaim("made").UID, claim)
			w.awaitOutput([]string{"adopt", " Nodes/" + strings.ToUpper(renamed.name)}, "has its PV")

			w.deleteClaim("made")
			w.deleteClaim("inherited")
			renamed.awaitVolumes(0)
			w.awaitNoPV(made)
			awaitEqual(w, "what the node remembers", renamed.remembered, nil)
		})
	}
}

func TestRenamedNodeSettlesWhatWasOpenUnderItsOldName(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.node("other", "10Gi")
	old := w.node("old", "10Gi", follower)
	old.crashMidCreate("data")
	w.deleteClaim("data")
	renamed := old.renamedTo("new", true)
	renamed.awaitSettled()
	renamed.awaitVolumes(0)
}

func TestAdoptionSurvivesAKillAtEachWrite(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.node("other", "10Gi")
	current := w.node("n0", "10Gi", follower)
	volume := w.bind("data", current)
	claim := w.getClaim("data").UID
	current.write(volume, "ledger")
	current.awaitRemembered(volume)

	for writes, killed := 1, true; killed; writes++ {
		current = current.renamedTo(fmt.Sprint("n", writes), true)
		killed = w.adoptAndKillAfter(current, writes)
		w.adopt(current, "--yes")
		adopted := w.awaitBound("data")
		equal(w, "the affinity", adopted.Spec.NodeAffinity, affinityTo(current))
		equal(w, "the reclaim policy", adopted.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
		equal(w, "the claim's UID", w.getClaim("data").UID, claim)
		equal(w, "the data", current.read(volume), "ledger")
		left := must(w.api.CoreV1().ConfigMaps(w.name).List(w.ctx, metav1.ListOptions{LabelSelector: ours + "replacement"}))(w)
		equal(w, "ConfigMaps left", len(left.Items), 0)
		if !killed && writes < 6 {
			w.Errorf("the command made only %d writes", writes-1)
		}
	}
}

// adoptAndKillAfter kills the command once so many of its writes have landed, and reports whether it got that far.
func (w *world) adoptAndKillAfter(n *node, writes int) bool {
	var seen atomic.Int32
	last := func(r *http.Request) bool {
		return r.Method != http.MethodGet && !strings.Contains(r.URL.Path, "/nodes/") && int(seen.Add(1)) == writes
	}
	return w.adoptAndKill(cli, n, last, true)
}

// adoptAndKill kills a program's adopt at a request, which lands or does not.
func (w *world) adoptAndKill(program string, n *node, at cluster.Matcher, lands bool) bool {
	ctx, kill := context.WithCancel(w.ctx)
	defer kill()
	proxy := w.proxy()
	proxy.Intercept(at, func(_ http.ResponseWriter, r *http.Request, forward http.Handler) {
		if lands {
			forward.ServeHTTP(httptest.NewRecorder(), r)
		}
		_, _ = io.Copy(io.Discard, r.Body) // Only then does the server notice that the client has gone.
		kill()
		<-r.Context().Done()
	})
	out, err := exec.CommandContext(ctx, program, "adopt", n.name, "--yes", "--kubeconfig", proxy.Kubeconfig).CombinedOutput()
	if err != nil && ctx.Err() == nil {
		w.Fatalf("adopt: %v\n%s", err, out)
	}
	return ctx.Err() != nil
}

func TestAdoptionIsRefusedWhileThereIsDoubt(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.node("other", "10Gi")
	old := w.node("old", "10Gi", follower)
	volume := w.bind("data", old)
	old.awaitRemembered(volume)
	uid := w.getPV(volume).UID
	old.powerOff()

	renamed := old.copyTo("new", true)
	w.refusedAdoption(renamed, old.name+", which still exists")
	old.remove()
	twin := old.copyTo("twin", true)
	w.refusedAdoption(renamed, twin.name+" reports the same volume")
	equal(w, "the PV's UID", w.getPV(volume).UID, uid)

	for target, complaint := range map[string]string{"pod/x": "is not node/NAME", "node/nowhere": "no sidecar has sent a heartbeat"} {
		out, _ := w.command("adopt", target)
		w.contains(out, complaint)
	}
}

func TestNodeRemembersNoSecret(t *testing.T) {
	w := newWorld(t)
	w.secret("login", "open-sesame")
	w.class(parameters(map[string]string{"csi.storage.k8s.io/provisioner-secret-name": "login", "csi.storage.k8s.io/provisioner-secret-namespace": w.name}))
	a := w.node("a", "10Gi", needsPassword("open-sesame"))
	a.awaitRemembered(w.bind("data", a))
	entry := string(must(os.ReadFile(a.remembered()[0]))(w))
	w.contains(entry, `"data"`, "login")
	if strings.Contains(entry, "open-sesame") {
		w.Errorf("the entry holds the secret: %s", entry)
	}
}

// No PV accounts for them, as after a rebuild, which gives the heartbeat the most to say.
func TestHeartbeatStaysSmallWithFiveThousandVolumes(t *testing.T) {
	w := worldFor(t) // Alone, as it needs a whole core.
	startControlPlanes(t)
	w.class()
	a := w.node("a", "10Gi")
	first := w.getPV(w.bind("data", a))
	a.awaitRemembered(first.Name)
	a.sidecar.Kill()
	template := a.recordOf(first.Name)
	for i := range 5000 {
		name := fmt.Sprint("many-", i)
		made := must(a.driver.AddVolume(driver.Volume{Name: name, Bytes: 1}))(w)
		a.setRecord(name, strings.NewReplacer(first.Name, name, first.Spec.CSI.VolumeHandle, made.ID, `"data"`, strconv.Quote(name)).Replace(template))
	}

	started := time.Now()
	a.restartSidecar()
	ready := time.Since(started)
	w.awaitOutput([]string{"status", "--driver", w.driver}, "remembers 5000 volumes")
	size := len(a.report())
	w.Logf("ready after %s, with a report of %d bytes", ready.Round(100*time.Millisecond), size)
	if size > 16<<10 {
		w.Errorf("the report has %d bytes", size)
	}
	equal(w, "PVs that adopt would create", strings.Count(w.adopt(a, "-o", "json"), `"action": "create"`), 5000)
}
