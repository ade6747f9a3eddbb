package journal

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Later releases must open what this one stores.
func TestVersion1InventoryOpens(t *testing.T) {
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS("testdata/v1/volumes")))
	inventory := NewInventory(dir)
	got, err := inventory.Recall(sample(Publishing).Name())
	must(t, err)
	if d := diff(portable(sample(Publishing).PV), got.PV); d != "" || got.Node != "a" {
		t.Errorf("it is from node %q, with a PV that differs (-want +got):\n%s", got.Node, d)
	}
	if d := diff([]string{sample(Publishing).Name()}, inventory.NamesOf(got.PV.Spec.CSI.VolumeHandle)); d != "" {
		t.Errorf("the names of its ID (-want +got):\n%s", d)
	}
}

func TestDamagedEntryIsNamedAndWrittenAgain(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, sample(Publishing).Name()+recordSuffix), []byte(`{"version":1,`), 0o600))
	inventory := NewInventory(dir)
	if problems := inventory.Unreadable(); len(problems) != 1 || !strings.Contains(problems[0], sample(Publishing).Name()) {
		t.Errorf("the problems are %q", problems)
	}
	must(t, inventory.Remember("a", sample(Publishing).PV))
	if _, known := NewInventory(dir).Get(sample(Publishing).Name()); !known {
		t.Error("it is not remembered after a restart")
	}
}

func TestVolumeIsRememberedBeforeItsRecordCloses(t *testing.T) {
	w := newWorld(t, setup{})
	w.befall(map[step][]mishap{removeRecord: {failBefore}})
	if _, err := w.a.provision(); err == nil {
		t.Fatal("the record was closed")
	}
	if s, _ := w.a.journal.Inventory.Get(volumeName); s.ID != w.a.volume.id {
		t.Errorf("the inventory has %+v", s)
	}
}
