package e2e

import (
	"os"
	"path/filepath"
	"testing"
)

// replaceSidecar is restartSidecar with the node's present flags.
func (n *node) replaceSidecar() {
	n.sidecar.Kill()
	n.startSidecar(binary)
	n.awaitReady()
}

func TestStateIsTakenAlongToANewDirectory(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi", noListing)
	kept := w.bind("kept", a)
	a.awaitRemembered(kept)
	a.crashMidCreate("first")
	w.deleteClaim("first")

	// While the new place is of no use, the old one serves.
	root := filepath.Join(w.TempDir(), "state")
	w.check(os.WriteFile(root, nil, 0o600))
	a.args = append(a.args, "--state-dir="+root)
	a.replaceSidecar()
	a.awaitVolumes(1)
	w.awaitOutput([]string{"status", "--driver", w.driver}, "The state stays in "+a.journalDir())

	a.crashMidCreate("second")
	w.deleteClaim("second")
	w.check(os.Remove(root))
	a.replaceSidecar()
	a.awaitVolumes(1) // Only a record that is still trusted has its volume deleted.
	must(os.Stat(filepath.Join(root, w.driver, "volumes", kept+".json")))(w)
	_, err := os.Stat(a.journalDir())
	equal(w, "the old directory is gone", os.IsNotExist(err), true)
	equal(w, "warnings of a lost journal", w.timesSaid(a.name, "JournalLost"), 0)
}
