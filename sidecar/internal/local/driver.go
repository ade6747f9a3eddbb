package local

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/loop"
)

// A driver that hangs is noticed within the sum of these; one that exits, at once.
const (
	probeInterval = 1500 * time.Millisecond
	probeTimeout  = 3 * time.Second
	awayInterval  = 200 * time.Millisecond
)

// ErrDriverChanged means that the driver came back with another name, topology or capabilities.
var ErrDriverChanged = errors.New("the driver has changed")

// A Driver is the node's CSI driver, and whether it answers.
type Driver struct {
	csiclient.Info
	Client *csiclient.Client

	// lost is when the driver stopped answering, or nil while it answers.
	lost      atomic.Pointer[time.Time]
	listeners []func()
}

// AwaitDriver waits until a driver answers, for as long as ctx lasts.
func AwaitDriver(ctx context.Context, client *csiclient.Client) (*Driver, error) {
	var logged time.Time
	for {
		info, err := greet(ctx, client)
		switch {
		case err == nil && !info.Can.Provision:
			return nil, fmt.Errorf("driver %s cannot provision: it lacks the CREATE_DELETE_VOLUME capability", info.Name)
		case err == nil:
			return &Driver{Info: info, Client: client}, nil
		case time.Since(logged) > 10*time.Second:
			klog.FromContext(ctx).Info("Waiting for the driver", "err", err)
			logged = time.Now()
		}
		if !loop.Pause(ctx, awayInterval) {
			return nil, ctx.Err()
		}
	}
}

func probe(ctx context.Context, client *csiclient.Client) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	return client.Probe(ctx)
}

func greet(ctx context.Context, client *csiclient.Client) (csiclient.Info, error) {
	if err := probe(ctx, client); err != nil {
		return csiclient.Info{}, err
	}
	return client.Info(ctx)
}

// Up reports whether the driver answers.
func (d *Driver) Up() bool { return d.lost.Load() == nil }

// AwayFor returns how long the driver has not answered, or zero.
func (d *Driver) AwayFor() time.Duration {
	if lost := d.lost.Load(); lost != nil {
		return time.Since(*lost)
	}
	return 0
}

// OnChange has listen called when the driver goes or returns. It must not
// block. Call OnChange before Follow.
func (d *Driver) OnChange(listen func()) { d.listeners = append(d.listeners, listen) }

// Follow probes the driver until ctx ends, or returns ErrDriverChanged.
func (d *Driver) Follow(ctx context.Context) error {
	for {
		cause := d.awaitLoss(ctx)
		if ctx.Err() != nil {
			return nil
		}
		klog.FromContext(ctx).Error(cause, "Lost the driver")
		d.set(new(time.Now()))

		back, err := AwaitDriver(ctx, d.Client)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil || !reflect.DeepEqual(back.Info, d.Info) {
			return ErrDriverChanged
		}
		klog.FromContext(ctx).Info("The driver is back")
		d.set(nil)
	}
}

func (d *Driver) awaitLoss(ctx context.Context) error {
	for {
		interval, cancel := context.WithTimeout(ctx, probeInterval)
		lost := d.Client.WaitForLoss(interval)
		cancel()
		if lost {
			return errors.New("the connection closed")
		}
		if err := probe(ctx, d.Client); err != nil {
			return err
		}
	}
}

func (d *Driver) set(lost *time.Time) {
	d.lost.Store(lost)
	for _, listen := range d.listeners {
		listen()
	}
}
