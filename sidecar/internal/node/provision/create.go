package provision

import (
	"context"
	"errors"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v10/controller"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// errSettled ends an attempt that needs neither a retry nor an event of the library's.
var errSettled = errors.New("nothing more to do for this claim")

// Provision makes the volumes of a claim's gang, and then the claim's PV.
func (p *Provisioner) Provision(ctx context.Context, o controller.ProvisionOptions) (*corev1.PersistentVolume, controller.ProvisioningState, error) {
	defer p.begin()()
	p.rush.note()
	p.withLibrary.Set(o.PVC.UID, true)
	pv, err := p.provision(ctx, p.Local.Claims.Get(cache.Key(o.PVC.Namespace, o.PVC.Name)))
	switch {
	case err == nil:
		p.withLibrary.Delete(o.PVC.UID)
		return pv.DeepCopy(), controller.ProvisioningFinished, nil
	case errors.Is(err, errSettled), errors.Is(err, journal.ErrUnwanted), errors.Is(err, journal.ErrPublished):
		p.withLibrary.Delete(o.PVC.UID)
		return nil, controller.ProvisioningFinished, &controller.IgnoredError{Reason: err.Error()} // It must not be wrapped.
	}
	// This state has the library keep the claim for its retry. Otherwise it would
	// log an error if the claim had left the node by then.
	return nil, controller.ProvisioningInBackground, err
}

func (p *Provisioner) provision(ctx context.Context, c *state.Claim) (*corev1.PersistentVolume, error) {
	if !p.Local.Assigned(c) {
		return nil, errSettled
	}
	gang, complete, err := p.gangOf(ctx, c)
	if err != nil {
		return nil, err
	}
	if !complete {
		p.claims.AddAfter(c.Key(), gangRecheck)
		return nil, errSettled
	}

	keys := make([]string, len(gang))
	for i, member := range gang {
		keys[i] = member.Key()
	}
	defer p.gangs.Lock(keys...)()
	if culprit, err := p.createGang(ctx, c, gang); err != nil {
		return nil, p.failed(ctx, c, culprit, gang, err)
	}
	pv, err := p.publish(ctx, c)
	if errors.As(err, new(journal.WriteError)) {
		return nil, p.failed(ctx, c, c, gang, err)
	}
	return pv, err
}

func (p *Provisioner) create(ctx context.Context, c *state.Claim) (err error) {
	record, open := p.recordOf(c)
	plan := record.Plan
	switch {
	case record.Made:
		return nil
	case !open || record.State == journal.Discarding:
		if plan, err = p.plan(ctx, c); err != nil {
			return err
		}
	}
	err = p.Journal.Create(ctx, plan, c.Source)
	if open && errors.As(err, new(journal.CreateError)) && p.revise(ctx, c) {
		err = p.Journal.Create(ctx, plan, c.Source)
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
	plan, err := p.plan(ctx, c)
	if err != nil {
		return false
	}
	revised, err := p.Journal.Revise(plan)
	return revised && err == nil
}

func (p *Provisioner) publish(ctx context.Context, c *state.Claim) (*corev1.PersistentVolume, error) {
	name := p.Local.Planner.Name(c.UID)
	record, _ := p.Journal.Get(name)
	// The claim may have moved on while the driver worked.
	if now := p.Local.Claims.Get(c.Key()); !p.Local.Assigned(now) || now.UID != c.UID || p.Local.Node() == nil {
		p.records.Add(name)
		return nil, errSettled
	}
	fate, err := p.Journal.Publish(ctx, name)
	if err != nil {
		return nil, err
	}
	if p.concluded(record.Record, fate); fate != journal.Published {
		return nil, errSettled
	}
	p.queueGang(c) // Mates that waited for this volume need not sit out their retry's delay.
	return record.PV, nil
}

var errNotAllowed = errors.New("not in the class's allowedTopologies")

type sourceElsewhere struct {
	source model.Source
	node   string
}

func (e sourceElsewhere) Error() string {
	return fmt.Sprintf("source %s is on node %s, and can only be copied there", e.source, e.node)
}

func (p *Provisioner) plan(ctx context.Context, c *state.Claim) (volume.Plan, error) {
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
