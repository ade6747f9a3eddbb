package snapshot

import "github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"

// CountOn returns how many snapshots a node has.
func (r *Router) CountOn(node string) int { return r.onNode.Count(node) }

// Listed reports whether the snapshots have been listed, or the cluster has no snapshot API.
func (r *Router) Listed() bool {
	select {
	case <-r.contents.Synced():
		return true
	default:
		return r.noAPI.Load()
	}
}

// OnNodeChange has handle called with each node that gains or loses a snapshot.
func (r *Router) OnNodeChange(handle func(node string)) {
	r.contents.OnChange(func(old, current *model.Content) {
		for _, c := range []*model.Content{old, current} {
			if c != nil && c.Node != "" {
				handle(c.Node)
			}
		}
	})
}
