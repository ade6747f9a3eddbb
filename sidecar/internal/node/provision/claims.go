package provision

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// gangRecheck is the pace for a claim whose gang is not all here.
const gangRecheck = 2 * time.Second

func (p *Provisioner) claimChanged(old, current *state.Claim) {
	stays := p.Local.Assigned(old) && p.Local.Assigned(current) && old.UID == current.UID
	if p.Local.Assigned(old) && !stays {
		p.backoffUntil.Delete(old.UID)
		p.siblingWait.Delete(old.UID)
		p.failing.Delete(old.UID)
		p.wakeGang(old)
		p.records.Add(p.Local.Planner.Name(old.UID))
	}
	if !p.Local.Assigned(current) {
		return
	}
	// Other updates change nothing, and must not cut a retry's delay short.
	if !stays || !slices.Equal(old.Gang, current.Gang) {
		p.claims.Add(current.Key())
		p.queueGang(current)
		if !p.Local.Driver.Up() {
			p.outage.Kick()
		}
	}
}

func (p *Provisioner) queueGang(c *state.Claim) {
	for _, name := range c.Gang {
		if name != c.Name {
			p.claims.Add(cache.Key(c.Namespace, name))
		}
	}
}

// wakeGang tries the rest of a gang at once, now that c holds it up no longer.
func (p *Provisioner) wakeGang(c *state.Claim) {
	for _, name := range c.Gang {
		if sibling := p.Local.Claims.Get(cache.Key(c.Namespace, name)); p.Local.Assigned(sibling) && !p.hasPV(sibling) {
			p.backoffUntil.Delete(sibling.UID)
			p.claims.Add(sibling.Key())
		}
	}
}

// unattended reports whether a claim waits for this node, and the library is not going to try it.
func (p *Provisioner) unattended(c *state.Claim) bool {
	return !p.library.Tracks(c.UID) && p.Local.Assigned(c) && !p.hasPV(c)
}

// retryClaims tries every waiting claim again, as something has changed for all of them.
func (p *Provisioner) retryClaims() {
	for _, c := range p.Local.Claims.List() {
		if p.Local.Assigned(c) {
			p.backoffUntil.Delete(c.UID)
			p.claims.Add(c.Key())
		}
	}
}

// recordOf returns a claim's open record. A shortened name may be another claim's too.
func (p *Provisioner) recordOf(c *state.Claim) (_ journal.Entry, open bool) {
	if record, open := p.Journal.Get(p.Local.Planner.Name(c.UID)); open && record.Claim().UID == c.UID {
		return record, true
	}
	return journal.Entry{}, false
}

// hasPV reports whether a claim's PV exists or may.
func (p *Provisioner) hasPV(c *state.Claim) bool {
	if record, _ := p.recordOf(c); record.Sent {
		return true
	}
	pv := p.Local.Volumes.Get(p.Local.Planner.Name(c.UID))
	return pv != nil && storagehelpers.IsVolumeBoundToClaim(pv.Object, c.Object)
}

// syncClaim enqueues a claim for the library once nothing stands in its way.
func (p *Provisioner) syncClaim(ctx context.Context, key string) (time.Duration, error) {
	c := p.Local.Claims.Get(key)
	if !p.Local.Assigned(c) {
		return 0, nil
	}
	if until, _ := p.backoffUntil.Get(c.UID); time.Until(until) > 0 {
		return time.Until(until), nil
	}
	// A gang is routed claim by claim, so the rest is most likely on its way.
	absent := func(name string) bool { return p.Local.Claims.Get(cache.Key(c.Namespace, name)) == nil }
	if slices.ContainsFunc(c.Gang, absent) {
		if left := p.siblingWait.Left(c.UID, gangRecheck); left > 0 {
			return left, nil
		}
	}
	if _, complete, err := p.gangOf(ctx, c); err != nil || !complete {
		return gangRecheck, err
	}
	p.library.EnqueueClaim(c)
	return 0, nil
}

// ShouldProvision turns claims away before the library has made any event,
// request or metric of them. It goes by the latest version of the claim, and not
// by the one that the library may have kept from an earlier attempt.
func (p *Provisioner) ShouldProvision(pvc *corev1.PersistentVolumeClaim) bool {
	c := p.Local.Claims.Get(cache.Key(pvc.Namespace, pvc.Name))
	if !p.Local.Assigned(c) || c.UID != pvc.UID {
		return false
	}
	until, _ := p.backoffUntil.Get(c.UID)
	possible := p.Local.Driver.Up() && p.Local.Node() != nil && p.Local.Class(c.Class) != nil
	return possible && !p.hasPV(c) && time.Until(until) <= 0
}

// gangOf returns the claims whose volumes must exist before c gets its PV, with c.
// It is incomplete while one of them is selected for another node, or for none.
func (p *Provisioner) gangOf(ctx context.Context, c *state.Claim) (gang []*state.Claim, complete bool, err error) {
	gang = []*state.Claim{c}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(c.Gang))) {
		if name == c.Name {
			continue
		}
		sibling, err := p.sibling(ctx, c, name)
		switch {
		case errors.Is(err, errNoReadsLeft):
			return nil, false, nil
		case err != nil:
			return nil, false, err
		case !p.wantsOurVolume(sibling):
			continue
		case sibling.Selected != p.Local.NodeName:
			return nil, false, nil
		default:
			gang = append(gang, sibling)
		}
	}
	return gang, true, nil
}

// wantsOurVolume reports whether a claim, which may be nil, waits for an ordinary volume in one of the driver's classes.
func (p *Provisioner) wantsOurVolume(c *state.Claim) bool {
	if c == nil || !c.Pending() {
		return false
	}
	return c.Ordinary() && p.Local.Class(c.Class) != nil
}

// Tenants can write any names into a gang, so looking them up has a small budget of its own. What
// is found to be no concern of ours is remembered for long enough to get through the largest gang.
const (
	siblingReadRate  = 2
	siblingReadBurst = 16
	siblingMemory    = 10 * time.Minute
)

var errNoReadsLeft = errors.New("no reads are left for the claims of gangs")

// sibling returns a claim of c's gang that may not have been routed here yet. It returns nil for one that wants no volume.
func (p *Provisioner) sibling(ctx context.Context, c *state.Claim, name string) (*state.Claim, error) {
	if sibling := p.Local.Claims.Get(cache.Key(c.Namespace, name)); sibling != nil {
		return sibling, nil
	}
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return nil, nil
	}
	member := [...]string{string(c.UID), name}
	if _, gone := p.goneSiblings.Get(member); gone {
		return nil, nil
	}
	if allowed := p.siblingReads.Allow(); !allowed {
		return nil, errNoReadsLeft
	}
	pvc, err := p.Local.Live.PVC(ctx, model.ClaimRef(c.Namespace, name, ""))
	if pvc != nil && model.ClaimOf(pvc).Pending() {
		return state.ClaimOf(pvc), nil
	}
	if err == nil {
		p.goneSiblings.Set(member, nil, siblingMemory)
	}
	return nil, err
}
