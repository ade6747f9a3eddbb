package journal

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/google/renameio/v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// An Inventory remembers the volumes that have had a PV on this node, so that the PV can
// be written again. It is evidence for keeping data, and never a ground for deleting any.
//
// It has a file for each volume, and reads them when it is first used and not at start.
// It is safe for concurrent use.
type Inventory struct {
	// dir is empty for an inventory that lives only in memory.
	dir string

	load       sync.Once
	mu         sync.Mutex
	volumes    map[string]Summary
	namesOf    map[string][]string
	unreadable []string
	deletions  []deletion
}

// A Summary is what an inventory keeps in memory of a volume.
type Summary struct {
	Name, ID string
	// Lineage is the name that the PV shares with those that stand for it in moves.
	Lineage string
	// Node and PV are the node's name and the PV's UID when the PV was last seen.
	Node      string
	PV        types.UID
	EveryNode bool
	// Claim is the key of the PV's claim, and Created is in Unix seconds by the API server's clock.
	Claim, Class string
	Created      int64
	// ReleasedOn is the UID that the Node had when it saw the PV Released.
	ReleasedOn types.UID
	// StandsIn is true of a move's own PV, and LeftBehind if that is the source of a move which has been finished.
	StandsIn, LeftBehind bool
	// sum is the checksum of what the disk holds, or zero if the write failed.
	sum uint32
}

// NewInventory returns the inventory in dir, or one in memory if that is empty.
func NewInventory(dir string) *Inventory {
	inv := &Inventory{dir: dir, volumes: map[string]Summary{}, namesOf: map[string][]string{}}
	inv.readDeletions()
	return inv
}

// lock takes the inventory, once it is loaded.
func (inv *Inventory) lock() (unlock func()) {
	inv.load.Do(inv.readAll)
	inv.mu.Lock()
	return inv.mu.Unlock
}

func (inv *Inventory) readAll() {
	files, _ := os.ReadDir(inv.dir) // It is made with the first file.
	for _, file := range files {
		name, isEntry := strings.CutSuffix(file.Name(), recordSuffix)
		if strings.HasPrefix(name, ".") {
			_ = os.Remove(filepath.Join(inv.dir, file.Name())) // A write that never finished.
			continue
		}
		if !isEntry {
			continue
		}
		if r, err := inv.Recall(name); err == nil {
			s, _ := summarize(r)
			inv.set(s)
		} else {
			inv.unreadable = append(inv.unreadable, err.Error())
		}
	}
}

func (inv *Inventory) set(s Summary) {
	inv.drop(s.Name)
	inv.volumes[s.Name] = s
	inv.namesOf[s.ID] = append(inv.namesOf[s.ID], s.Name)
}

func (inv *Inventory) drop(name string) {
	id := inv.volumes[name].ID
	inv.namesOf[id] = slices.DeleteFunc(inv.namesOf[id], func(other string) bool { return other == name })
	if len(inv.namesOf[id]) == 0 {
		delete(inv.namesOf, id)
	}
	delete(inv.volumes, name)
}

// summarize also returns r as JSON.
func summarize(r model.Remembered) (Summary, []byte) {
	data, _ := json.Marshal(r) // Plain API types always encode.
	pv := model.VolumeOf(r.PV)
	return Summary{
		Name: pv.Name, Lineage: pv.Lineage(), ID: pv.Handle, Node: r.Node, PV: pv.UID, EveryNode: pv.EveryNode,
		Claim: pv.Claim, Class: pv.Class, Created: r.PV.CreationTimestamp.Unix(), ReleasedOn: r.ReleasedOn,
		StandsIn: pv.StandsIn(), LeftBehind: pv.MoveSource() && pv.MovedBy() == "",
		sum: crc32.ChecksumIEEE(data),
	}, data
}

func (inv *Inventory) path(name string) string { return filepath.Join(inv.dir, name+recordSuffix) }

// Get returns what is remembered under a PV's name.
func (inv *Inventory) Get(name string) (Summary, bool) {
	defer inv.lock()()
	s, known := inv.volumes[name]
	return s, known
}

// All returns every volume, in no order.
func (inv *Inventory) All() []Summary {
	defer inv.lock()()
	return slices.Collect(maps.Values(inv.volumes))
}

// NamesOf returns the names under which a volume ID is remembered.
func (inv *Inventory) NamesOf(id string) []string {
	defer inv.lock()()
	return slices.Clone(inv.namesOf[id])
}

// Kin returns those of NamesOf that are of a lineage. They are names that one volume has had in a move.
func (inv *Inventory) Kin(id, lineage string) []string {
	defer inv.lock()()
	return slices.DeleteFunc(slices.Clone(inv.namesOf[id]), func(name string) bool { return inv.volumes[name].Lineage != lineage })
}

// Unreadable says what is wrong with each file that could not be read. Those are replaced if their PV exists.
func (inv *Inventory) Unreadable() []string {
	defer inv.lock()()
	return inv.unreadable
}

// Recall reads all that is remembered of a volume.
func (inv *Inventory) Recall(name string) (r model.Remembered, err error) {
	if inv.dir == "" {
		return r, errors.New("the state directory cannot be written")
	}
	data, err := os.ReadFile(inv.path(name))
	if err != nil {
		return r, err
	}
	whole, err := unseal(data)
	if err == nil {
		err = json.Unmarshal(whole.Record, &r)
	}
	complete := r.PV != nil && r.PV.Name == name && r.PV.Spec.CSI != nil
	if err == nil && !complete {
		err = errors.New("its PV is incomplete")
	}
	if err != nil {
		return r, fmt.Errorf("%s cannot be read: %w", inv.path(name), err)
	}
	return r, nil
}

// Remember notes that a PV points to a volume on this node, unless it is noted just so already.
// Call it, and Forget, with the volume's lock.
func (inv *Inventory) Remember(node string, pv *corev1.PersistentVolume) error {
	return inv.remember(model.Remembered{Node: node, PV: portable(pv)})
}

// RememberReleased is Remember for a PV whose claim has been deleted.
func (inv *Inventory) RememberReleased(node *model.Node, pv *corev1.PersistentVolume) error {
	return inv.remember(model.Remembered{Node: node.Name, PV: portable(pv), ReleasedOn: node.UID})
}

func (inv *Inventory) remember(r model.Remembered) error {
	s, data := summarize(r)
	if known, _ := inv.Get(s.Name); known == s {
		return nil
	}
	err := inv.writeFile(s.Name+recordSuffix, seal(rememberedVersion, data, 0))
	if err != nil {
		s.sum = 0
	}
	defer inv.lock()()
	inv.set(s)
	return err
}

func (inv *Inventory) writeFile(name string, data []byte) error {
	if inv.dir == "" {
		return nil
	}
	if err := os.Mkdir(inv.dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return WriteError{err}
	}
	if err := renameio.WriteFile(filepath.Join(inv.dir, name), data, 0o600, renameio.WithTempDir(inv.dir)); err != nil {
		return WriteError{err}
	}
	return nil
}

// Forget drops a volume that no longer exists.
func (inv *Inventory) Forget(name string) error {
	defer inv.lock()()
	inv.drop(name)
	if inv.dir == "" {
		return nil
	}
	if err := os.Remove(inv.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return WriteError{err}
	}
	return nil
}

// Wiped has every volume written again by its next Remember.
func (inv *Inventory) Wiped() {
	defer inv.lock()()
	for name, s := range inv.volumes {
		s.sum = 0
		inv.volumes[name] = s
	}
}

// portable leaves out what belongs to one cluster's copy of a PV, or changes with every write.
func portable(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	kept := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: pv.Name, UID: pv.UID, CreationTimestamp: pv.CreationTimestamp,
			Labels: pv.Labels, Annotations: pv.Annotations,
		},
		Spec: pv.Spec,
	}
	if ref := pv.Spec.ClaimRef; ref != nil {
		kept.Spec.ClaimRef = &corev1.ObjectReference{Namespace: ref.Namespace, Name: ref.Name, UID: ref.UID}
	}
	return kept
}
