package e2e

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

var shellBlock = regexp.MustCompile("(?s)```sh\n(.*?)```")

// runbook returns a function that runs the next block of commands in a section of docs/nodes.md,
// with these variables set. The test fails unless it has run them all.
func (w *world) runbook(heading string) (next func(variables ...string) string) {
	_, section, _ := strings.Cut(string(must(os.ReadFile("../../docs/nodes.md"))(w)), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	blocks := shellBlock.FindAllStringSubmatch(section, -1)
	w.Cleanup(func() { equal(w, "blocks of the runbook that were not run", blocks, nil) })
	return func(variables ...string) string {
		w.Helper()
		if len(blocks) == 0 {
			w.Fatalf("section %q has no more commands", heading)
		}
		script := blocks[0][1]
		blocks = blocks[1:]
		return w.shell(script, variables...)
	}
}

// shell runs a script that may use kubectl and our commands.
func (w *world) shell(script string, variables ...string) string {
	w.Helper()
	bin := w.TempDir()
	w.check(os.Symlink(must(cluster.KubernetesBinary(w.ctx, "kubectl"))(w), filepath.Join(bin, "kubectl")))
	w.check(os.Symlink(cli, filepath.Join(bin, "csi-node-provisioner")))
	shell := exec.CommandContext(w.ctx, "/bin/sh", "-euxc", script)
	shell.Env = append(variables, "PATH="+bin, "HOME="+bin, "KUBECONFIG="+w.control.Kubeconfig, "DRIVER="+w.driver, "NS="+w.name)
	out, err := shell.CombinedOutput()
	if err != nil {
		w.Fatalf("%v:\n%s", err, out)
	}
	return string(out)
}

// follow runs the command that a message gives after these words, to the letter.
func (w *world) follow(message, words string) {
	w.Helper()
	_, command, found := strings.Cut(message, words+", run: ")
	if !found {
		w.Fatalf("%q has no command after %q", message, words)
	}
	command, _, _ = strings.Cut(command, ". ")
	w.shell(command)
}

// database starts a StatefulSet of one pod on a node, and writes to its volume.
func (w *world) database(n *node) (volume string) {
	n.awaitLabel(w.readyLabel(), true)
	w.statefulSet("db", 1, w.podSpec("", prefers(n)), w.newClaim("data", "1Gi"))
	w.awaitPodOn("db-0", n)
	volume = w.awaitBoundOn("data-db-0", n).Name
	n.write(volume, "ledger")
	n.awaitRemembered(volume)
	return volume
}

func (w *world) awaitAnotherVolume(claim, old string) {
	w.Helper()
	w.eventually(claim+" to have a new volume", func() bool {
		c := w.getClaim(claim)
		return c != nil && c.Spec.VolumeName != "" && c.Spec.VolumeName != old
	})
	w.awaitNoPV(old)
}

func TestRunbookReplaceANode(t *testing.T) {
	w := newWorld(t)
	next := w.runbook("Replace a node")
	w.class(allowing(w.readyLabel()))
	spare, dead := w.node("spare", "10Gi"), w.node("dead", "10Gi", follower)
	volume := w.database(dead)
	dead.powerOff()

	w.contains(next("NODE="+dead.name), "Lost nodes", w.name+"/data-db-0")
	next("CLAIM=data-db-0", "POD=db-0", "PV="+volume)
	w.awaitAnotherVolume("data-db-0", volume)
	w.awaitPodOn("db-0", spare)
}

func TestRunbookReimageANode(t *testing.T) {
	w := newWorld(t)
	next := w.runbook("Re-image a node")
	w.class(allowing(w.readyLabel()))
	a := w.node("a", "10Gi", noListing)
	volume := w.database(a)
	a.powerOff()
	w.check(errors.Join(os.RemoveAll(a.config.Dir), os.RemoveAll(a.journalDir())))
	a.driver = must(driver.New(a.config))(w)
	a.serve()
	a.restartSidecar()
	w.awaitEvent(a.name, "JournalLost", "re-imaged")
	w.awaitEvent(volume, "VolumeMissing")

	w.contains(next(), "state was lost", volume, "the audit is off")
	next("CLAIM=data-db-0", "POD=db-0")
	w.awaitAnotherVolume("data-db-0", volume)
	w.awaitPodOn("db-0", a)
}

func TestRunbookRenameANode(t *testing.T) {
	w := newWorld(t)
	next := w.runbook("Rename a node")
	w.class(allowing(w.readyLabel()))
	w.node("other", "10Gi")
	old := w.node("old", "10Gi", follower)
	volume := w.database(old)
	old.powerOff()
	renamed := old.copyTo("new", true)

	w.contains(next("OLD="+old.name, "NEW="+renamed.name), "replace", w.name+"/data-db-0")
	w.deletePod("db-0") // As the pod garbage collector does within a minute.
	next("NEW=" + renamed.name)
	w.awaitPodOn("db-0", renamed)
	equal(w, "the data", renamed.read(w.awaitBound("data-db-0").Name), "ledger")
	equal(w, "the PV", w.awaitBound("data-db-0").Name, volume)
}

func TestRunbookRebuildACluster(t *testing.T) {
	w := newWorld(t)
	next := w.runbook("Rebuild a cluster")
	w.class(allowing(w.readyLabel()))
	w.node("other", "10Gi")
	a := w.node("a", "10Gi", follower, noListing)
	w.database(a)

	w.check(w.api.AppsV1().StatefulSets(w.name).Delete(w.ctx, "db", metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationOrphan)}))
	w.eventually("the StatefulSet to go", func() bool {
		_, err := w.api.AppsV1().StatefulSets(w.name).Get(w.ctx, "db", metav1.GetOptions{})
		return err != nil
	})
	w.deletePod("db-0")
	w.rebuild(a)

	w.contains(next("NODE="+a.name), "create", w.name+"/data-db-0")
	w.statefulSet("db", 1, w.podSpec(""), w.newClaim("data", "1Gi"))
	w.awaitPodOn("db-0", a)
	adopted := w.awaitBound("data-db-0")
	equal(w, "the reclaim policy", adopted.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimRetain)
	equal(w, "the data", a.read(adopted.Name), "ledger")
}
