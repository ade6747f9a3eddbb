package topology

import (
	"regexp"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
)

// nodeKey matches keys such as topology.topolvm.io/node, openebs.io/nodeid and kubernetes.io/hostname.
var nodeKey = regexp.MustCompile(`(?i)(^|[-_./])(node|host)([-_.]?(name|id))?$`)

// OfNode returns the part of a node's segment that is about the node itself, and not about
// something wider such as a zone: the keys that say so, and those whose value is the node's name.
func (s Segment) OfNode(name string) Segment {
	own := Segment{}
	for key, value := range s {
		if value == name || nodeKey.MatchString(key) {
			own[key] = value
		}
	}
	return own
}

// Affinity returns the node affinity that admits the nodes in the segment, or nil if that is empty.
func (s Segment) Affinity() *corev1.VolumeNodeAffinity {
	return Affinity([]*csi.Topology{{Segments: s}})
}
