package mover

import (
	"crypto/sha256"
	"encoding/binary"
	"hash"
)

// A digest sums a whole tree up. The sender makes it from what it has read, and the receiver from what is on its disk.
// Entries must be added in the order of a walk.
type digest struct {
	hash   hash.Hash
	record []byte
}

func newDigest() *digest { return &digest{hash: sha256.New()} }

// addTwin takes a further name of the file at first.
func (d *digest) addTwin(path, first string) {
	d.record = appendText(appendText(d.record[:0], path), first)
	d.add('t')
}

func (d *digest) addEntry(path string, m metadata) {
	d.record = m.appendTo(appendText(d.record[:0], path))
	d.add('e')
}

func (d *digest) addContents(c *contents) {
	d.record = binary.AppendVarint(d.record[:0], c.size)
	d.add('s')
	for index, s := range c.all() {
		d.record = append(binary.AppendVarint(d.record[:0], index), s[:]...)
		d.add('c')
	}
}

// add ends the record with its kind and its length, so that no two trees give the same run of bytes.
func (d *digest) add(kind byte) {
	d.record = binary.BigEndian.AppendUint32(append(d.record, kind), uint32(len(d.record)))
	d.hash.Write(d.record)
}

func (d *digest) sum() []byte { return d.hash.Sum(nil) }
