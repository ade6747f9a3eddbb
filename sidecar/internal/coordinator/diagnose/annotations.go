package diagnose

import (
	"context"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// followAnnotations warns of the annotations of bound claims and of PVs that make no sense.
// Those of a pending claim are announced as it is routed.
func (w *Diagnoser) followAnnotations() {
	w.claims = loop.New(w.syncClaim, loop.Options{})
	w.volumes = loop.New(w.syncVolume, loop.Options{})
	queueClaim := func(c *model.Claim) {
		if c != nil && len(c.Problems) > 0 {
			w.claims.Add(c.Key())
		}
	}
	w.View.Claims.OnEach(queueClaim)
	w.View.Volumes.OnEach(func(pv *model.Volume) {
		queueClaim(w.View.Claims.Get(pv.Claim)) // Its PV tells whose the claim is, and may arrive after it.
		if len(pv.Problems()) > 0 {
			w.volumes.Add(pv.Name)
		}
	})
}

func (w *Diagnoser) syncClaim(_ context.Context, key string) (time.Duration, error) {
	c := w.View.Claims.Get(key)
	if c == nil || c.Volume == "" || len(c.Problems) == 0 {
		return 0, nil
	}
	driver := c.Provisioner
	if pv := w.View.Volumes.Get(c.Volume); pv != nil {
		driver = pv.Driver
	}
	if driver == w.View.Driver {
		findings.AnnounceAnnotations(w.Events, c)
	}
	return reminder, nil
}

func (w *Diagnoser) syncVolume(_ context.Context, name string) (time.Duration, error) {
	pv := w.View.Volumes.Get(name)
	if pv == nil || pv.Driver != w.View.Driver || len(pv.Problems()) == 0 {
		return 0, nil
	}
	for _, problem := range pv.Problems() {
		w.Events.WarnOnce(pv.Subject(), names.InvalidAnnotation, "The PV's %s.", problem)
	}
	return reminder, nil
}
