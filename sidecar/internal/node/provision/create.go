package provision

import (
	"context"
	"errors"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/provision/library"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// Provision makes the volumes of a claim's gang, and then the claim's PV.
func (p *Provisioner) Provision(ctx context.Context, pvc *corev1.PersistentVolumeClaim) (*corev1.PersistentVolume, error) {
	pv, err := p.provision(ctx, p.Local.Claims.Get(cache.Key(pvc.Namespace, pvc.Name)))
	if errors.Is(err, journal.ErrUnwanted) || errors.Is(err, journal.ErrPublished) {
		return nil, fmt.Errorf("%w: %w", library.ErrDone, err)
	}
	return pv, err
}

func (p *Provisioner) provision(ctx context.Context, c *state.Claim) (*corev1.PersistentVolume, error) {
	if !p.Local.Assigned(c) {
		return nil, library.ErrDone
	}
	gang, complete, err := p.gangOf(ctx, c)
	if err != nil {
		return nil, err
	}
	if !complete {
		p.claims.AddAfter(c.Key(), gangRecheck)
		return nil, library.ErrDone
	}

	keys := make([]string, len(gang))
	for i, member := range gang {
		keys[i] = member.Key()
	}
	defer p.gangs.Lock(keys...)()
	if failedClaim, err := p.createGang(ctx, c, gang); err != nil {
		return nil, p.failed(ctx, c, failedClaim, gang, err)
	}
	pv, err := p.createPV(ctx, c)
	if errors.As(err, new(journal.WriteError)) {
		return nil, p.failed(ctx, c, c, gang, err)
	}
	return pv, err
}

func (p *Provisioner) create(ctx context.Context, c *state.Claim) (err error) {
	record, open := p.recordOf(c)
	plan, source := record.Plan, record.Source
	switch {
	case record.Made:
		return nil
	case !open || record.State == journal.Discarding:
		if plan, source, err = p.plan(ctx, c); err != nil {
			return err
		}
	}
	err = p.Journal.Create(ctx, plan, source)
	if open && errors.As(err, new(journal.CreateError)) {
		if revised := p.revise(ctx, c); revised {
			err = p.Journal.Create(ctx, plan, source)
		}
	}
	if err == nil {
		p.made(ctx, c)
	}
	return err
}

// revise reports whether it has replaced a recorded request that keeps failing,
// as it does once the class has been replaced.
func (p *Provisioner) revise(ctx context.Context, c *state.Claim) bool {
	if _, open := p.recordOf(c); !open {
		return false
	}
	plan, _, err := p.plan(ctx, c)
	if err != nil {
		return false
	}
	revised, err := p.Journal.Revise(plan)
	return revised && err == nil
}

func (p *Provisioner) createPV(ctx context.Context, c *state.Claim) (*corev1.PersistentVolume, error) {
	name := p.Local.Planner.Name(c.UID)
	record, _ := p.Journal.Get(name)
	// The claim may have left the node while the driver worked.
	if p.stillAssigned(c) == nil || p.Local.Node() == nil {
		p.records.Add(name)
		return nil, library.ErrDone
	}
	result, err := p.Journal.CreatePV(ctx, name)
	if err != nil {
		return nil, err
	}
	p.concluded(record.Record, result)
	if result != journal.Published {
		return nil, library.ErrDone
	}
	p.queueGang(c) // Siblings that waited for this volume need not sit out their retry's delay.
	return record.PV, nil
}

// stillAssigned returns the latest version of a claim, or nil if that no longer waits for this node.
func (p *Provisioner) stillAssigned(c *state.Claim) *state.Claim {
	if latest := p.Local.Claims.Get(c.Key()); p.Local.Assigned(latest) && latest.UID == c.UID {
		return latest
	}
	return nil
}

var errNotAllowed = errors.New("not in the class's allowedTopologies")

type sourceElsewhere struct {
	source model.Source
	node   string
}

func (e sourceElsewhere) Error() string {
	return fmt.Sprintf("source %s is on node %s, and can only be copied there", e.source, e.node)
}

// plan returns how to make a claim's volume, and what that is filled from.
func (p *Provisioner) plan(ctx context.Context, c *state.Claim) (volume.Plan, *model.Source, error) {
	if c.Namespace == p.OwnNamespace && c.Object.Annotations[names.Staging] != "" {
		return p.planStaged(ctx, c)
	}
	plan, err := p.planFor(ctx, c)
	return plan, c.Source, err
}

func (p *Provisioner) planFor(ctx context.Context, c *state.Claim) (volume.Plan, error) {
	class := p.Local.Class(c.Class)
	switch {
	case class == nil:
		return volume.Plan{}, fmt.Errorf("class %s does not exist", c.Class)
	case !class.Admits(p.Local.Labels()):
		return volume.Plan{}, errNotAllowed
	}
	order, err := p.Local.Planner.Order(ctx, p.Local.API.StorageV1(), c.Object, class.StorageClass)
	if err != nil {
		return volume.Plan{}, err
	}
	if c.Source == nil {
		return p.Local.Planner.Plan(order)
	}

	if order.Content, err = p.content(ctx, c, class); err != nil {
		return volume.Plan{}, err
	}
	plan, err := p.Local.Planner.Plan(order)
	if err != nil {
		return volume.Plan{}, err
	}
	return plan, p.Sources.Protect(ctx, *c.Source)
}

// content returns what the driver is to copy for c, if it can do so on this node.
func (p *Provisioner) content(ctx context.Context, c *state.Claim, class *model.Class) (*csi.VolumeContentSource, error) {
	data, err := p.Sources.Find(ctx, *c.Source)
	if err != nil {
		return nil, err
	}
	if err := data.Suits(c.Object, p.Local.Driver.Name, p.KeepVolumeMode); err != nil {
		return nil, err
	}
	if class.CopiesBetweenNodes {
		return data.Content, nil
	}
	node, err := p.Local.Locate(ctx, data)
	if err == nil && node != "" && node != p.Local.NodeName {
		return nil, sourceElsewhere{data.Source, node}
	}
	return data.Content, err
}
