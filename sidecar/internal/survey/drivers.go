package survey

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Drivers returns the drivers that csi-node-provisioner runs for.
func (cl *Cluster) Drivers(ctx context.Context) ([]string, error) {
	leases, err := cl.leases(ctx, names.DriverLabel)
	drivers := sets.New[string]()
	for _, l := range leases {
		drivers.Insert(l.Labels[names.DriverLabel])
	}
	return sets.List(drivers), err
}

// DriversOn returns the drivers whose sidecar has sent a heartbeat from a node.
func (cl *Cluster) DriversOn(ctx context.Context, node string) (drivers []string, err error) {
	leases, err := cl.leases(ctx, names.DriverLabel)
	for _, l := range leases {
		if h := model.HeartbeatOf(&l); h != nil && h.Node == node {
			drivers = append(drivers, l.Labels[names.DriverLabel])
		}
	}
	return sets.List(sets.New(drivers...)), err
}

// ErrUnknownDriver means that nothing in the cluster has a driver's name.
var ErrUnknownDriver = errors.New("the cluster has no such driver")

// FindDriver returns a driver's name as the cluster spells it, from its sidecars, its classes or its PVs.
func (cl *Cluster) FindDriver(ctx context.Context, typed string) (string, error) {
	same := func(name string) bool { return strings.EqualFold(name, strings.TrimSpace(typed)) }
	served, err := cl.Drivers(ctx)
	if err != nil {
		return "", err
	}
	if n := slices.IndexFunc(served, same); n >= 0 {
		return served[n], nil
	}
	classes := cache.New(cl.API.StorageV1().StorageClasses(), cache.Selector{}, model.ClassOf)
	volumes := cache.New(cl.API.CoreV1().PersistentVolumes(), cache.Selector{Labels: names.RouteLabel}, model.VolumeOf)
	if err := (cache.Set{classes, volumes}).Load(ctx); err != nil {
		return "", fmt.Errorf("look for driver %s: %w", typed, err)
	}
	provisioners := classes.IndexBy(func(c *model.Class) string { return c.Provisioner })
	volumeDrivers := volumes.IndexBy(func(pv *model.Volume) string { return pv.Driver })
	others := slices.Concat(provisioners.Terms(), volumeDrivers.Terms())
	if n := slices.IndexFunc(others, same); n >= 0 {
		return others[n], nil
	}
	return "", fmt.Errorf("%w as %q; sidecars run for: %s", ErrUnknownDriver, typed, cmp.Or(strings.Join(served, ", "), "none"))
}

// FindDrivers is FindDriver for several names.
func (cl *Cluster) FindDrivers(ctx context.Context, typed []string) (drivers []string, err error) {
	for _, name := range typed {
		driver, err := cl.FindDriver(ctx, name)
		if err != nil {
			return nil, err
		}
		drivers = append(drivers, driver)
	}
	return drivers, nil
}

// DriverOf returns the driver of a claim's PV or else of its class, or "" if there is none.
func (cl *Cluster) DriverOf(ctx context.Context, c *model.Claim) (string, error) {
	if c.Volume != "" {
		pv, err := cl.API.CoreV1().PersistentVolumes().Get(ctx, c.Volume, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return c.Provisioner, nil
		} else if err != nil {
			return "", err
		}
		return model.VolumeOf(pv).Driver, nil
	}
	if len(validation.IsDNS1123Subdomain(c.Class)) > 0 {
		return "", nil
	}
	class, err := cl.API.StorageV1().StorageClasses().Get(ctx, c.Class, metav1.GetOptions{})
	if err != nil {
		return "", client.Failure(err, "read class "+c.Class)
	}
	return class.Provisioner, nil
}
