package mover

import (
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// A node is an entry of the target, as the sender knows it. A pass may be cut short at any
// point, so its flags say what is still to be done, and are cleared only once that has been sent.
type node struct {
	name     string
	parent   *node
	children []*node
	// first is set for a further name of a file, and nothing below it is then used.
	first *node

	metadata metadata
	contents contents
	// stamp is the source's, from before the entry was read. It proves something only in the epoch proven.
	stamp  stamp
	proven uint32

	// absent nodes are not on the target yet, unread ones may differ in their contents, and undescribed ones in their metadata.
	absent, unread, undescribed bool
}

func (n *node) path() string {
	if n.parent == nil {
		return "."
	}
	return join(n.parent.path(), n.name)
}

func (n *node) isFile() bool { return n.first == nil && n.metadata.kind() == unix.S_IFREG }

func (n *node) addTo(d *digest, path string) {
	if n.first != nil {
		d.addTwin(path, n.first.path())
		return
	}
	d.addEntry(path, n.metadata)
	if n.isFile() {
		d.addContents(&n.contents)
	}
	for _, child := range n.children {
		child.addTo(d, join(path, child.name))
	}
}

// learnTarget builds the tree from the receiver's list of what an earlier attempt has left.
func learnTarget(s *stream, chunks *chunker) (root *node, err error) {
	// The list is in the order of a walk, so an entry's directory is the entry before it, or above that.
	var last *node
	for {
		m, err := s.receive()
		switch {
		case err != nil:
			return nil, err
		case m.verb == hasNoMore && root != nil:
			return root, nil
		case m.verb == hasChunk && last != nil:
			last.contents.set(m.offset/chunks.size, m.sum)
		case m.verb == hasDirectory || m.verb == hasFile:
			if last, err = listed(m, last); err != nil {
				return nil, err
			}
			if last.parent == nil {
				root = last
			}
		default:
			return nil, errMalformed
		}
	}
}

// listed adds an entry of the receiver's list to the tree. before is nil for the root.
func listed(m message, before *node) (*node, error) {
	n := &node{name: strings.Clone(path.Base(m.path)), contents: contents{size: m.length}, undescribed: true}
	n.metadata.mode = unix.S_IFREG
	if m.verb == hasDirectory {
		n.metadata.mode = unix.S_IFDIR
	}
	if before == nil {
		return n, nil
	}
	for n.parent = before; n.parent != nil; n.parent = n.parent.parent {
		if n.parent.path() == path.Dir(m.path) {
			n.parent.children = append(n.parent.children, n)
			return n, nil
		}
	}
	return nil, errMalformed
}
