package inspect

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/replace"
)

// ExplainVolume explains a PersistentVolume. A bound one is explained by its claim.
func (i *Inspector) ExplainVolume(ctx context.Context, name string) (Explanation, error) {
	q := i.inquire()
	object, err := q.api().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return Explanation{}, err
	}
	c := diagnosis.VolumeCase{Now: time.Now(), PV: model.VolumeOf(object), Holders: replace.Holders(object), LastCopy: object.Annotations[names.LastCopy]}
	if changed := object.Status.LastPhaseTransitionTime; changed != nil {
		c.Released = changed.Time
	}
	if c.PV.Released && c.PV.Deletable && c.PV.Driver != "" {
		s, err := q.stateFor(ctx, c.PV.Driver)
		if err != nil {
			return Explanation{}, err
		}
		c.Cluster = s.known
		if c.Warnings, err = q.warningsOn(ctx, object); err != nil {
			return Explanation{}, err
		}
	}
	if f, found := c.Finding(); found {
		return q.explanation("pv", "", name, f), nil
	}
	f, err := q.claimByKey(ctx, c.PV.Claim)
	return q.explanation("pv", object.Spec.ClaimRef.Namespace, name, f), err
}
