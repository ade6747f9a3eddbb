package journal

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// confirm checks that the volume is wanted and has never been in use, which is
// what allows an unfinished one to be deleted. The PV is read first: none of ours
// can appear under our lock, so a claim that is unbound afterwards never had one.
func (j *Journal) confirm(ctx context.Context, want Record) error {
	if j.mayHavePV(want) {
		pv, err := j.Cluster.PV(ctx, want.Name())
		switch {
		case err != nil:
			return err
		case pv != nil && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == want.Claim().UID:
			return ErrPublished
		case pv != nil:
			return nameTaken(want.Name())
		}
	}
	claim, err := j.Cluster.Claim(ctx, want.Claim())
	if err == nil && !j.wants(claim) {
		return ErrUnwanted
	}
	return err
}

// mayHavePV notes an attempt, and reports whether it is worth a read to rule out
// an existing PV. Under Delete, overlooking one costs a call and no data: its
// finalizer holds it until the record is reconciled. So the first attempt does
// without, unless the name is shortened and could be another claim's.
func (j *Journal) mayHavePV(want Record) bool {
	_, tried := j.tried.Get(want.Name())
	j.tried.Set(want.Name(), nil, time.Hour)
	return tried || !want.Deletable() || !strings.HasSuffix(want.Name(), string(want.Claim().UID))
}

func nameTaken(name string) error {
	return fmt.Errorf("the name %s belongs to another claim's volume; is --volume-name-uuid-length too short?", name)
}

func (j *Journal) wants(claim *model.Claim) bool {
	return claim != nil && claim.Pending() && claim.Selected == j.Node
}
