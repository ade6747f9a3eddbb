package inventory

import (
	"context"
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// vouch answers the coordinator, which asks whether the node has a PV's volume before another copy of it is deleted.
func (k *Keeper) vouch(ctx context.Context, name string) error {
	uids, err := k.vouchable(ctx, k.Local.Volumes.Get(name))
	if before, _ := k.vouches.Get(name); slices.Equal(before, uids) {
		return err
	}
	if len(uids) > 0 {
		k.vouches.Set(name, uids)
	} else {
		k.vouches.Delete(name)
	}
	k.Changed()
	return err
}

// vouchable returns the UIDs that a PV, which may be nil, asks about, if its volume is remembered and the driver has it.
func (k *Keeper) vouchable(ctx context.Context, pv *state.Volume) ([]string, error) {
	if pv == nil || len(pv.VouchFor()) == 0 {
		return nil, nil
	}
	if known, remembered := k.Journal.Inventory.Get(pv.Name); !remembered || known.ID != pv.Handle {
		return nil, nil
	}
	present, err := k.driver.has(ctx, pv.Object)
	if err != nil {
		return nil, err
	}
	k.flag(&k.missing, pv.Name, !present)
	if !present {
		return nil, nil
	}
	return pv.VouchFor(), nil
}

func (k *Keeper) vouched() (uids []string) {
	for _, some := range k.vouches.Clone() {
		uids = append(uids, some...)
	}
	slices.Sort(uids)
	return uids
}
