// Package driver follows the CSI driver: what it is, whether it answers, and when it changes.
package driver

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
)

// While the driver is away it is looked for at the first pace, or at the second
// if it does answer, with an error.
const (
	absentInterval   = 200 * time.Millisecond
	notReadyInterval = time.Second
)

// ErrChanged means that the driver came back with another name, topology or capabilities.
var ErrChanged = errors.New("the driver has changed")

// A Driver is the node's CSI driver, and whether it answers.
type Driver struct {
	csiclient.Info
	// Listeners hear when the driver goes or returns.
	loop.Listeners
	Client *csiclient.Client

	// latency is how long the last answer to a probe took.
	latency time.Duration
	// lost is when the driver stopped answering, or nil while it answers.
	lost atomic.Pointer[time.Time]
}

// Await waits until a driver answers, for as long as ctx lasts.
func Await(ctx context.Context, client *csiclient.Client) (*Driver, error) {
	var logged time.Time
	for {
		d, err := greet(ctx, client)
		switch {
		case err == nil && !d.Can.Provision:
			return nil, fmt.Errorf("driver %s cannot provision: it lacks the CREATE_DELETE_VOLUME capability", d.Name)
		case err == nil:
			return d, nil
		case time.Since(logged) > 10*time.Second:
			klog.FromContext(ctx).Info("Waiting for the driver", "err", err)
			logged = time.Now()
		}
		pause := absentInterval
		if client.Connected() {
			pause = notReadyInterval
		}
		if !loop.Pause(ctx, pause) {
			return nil, ctx.Err()
		}
	}
}

func greet(ctx context.Context, client *csiclient.Client) (*Driver, error) {
	answer := probe(ctx, client)
	if answer.err != nil {
		return nil, answer.err
	}
	info, err := client.Info(ctx)
	return &Driver{Info: info, Client: client, latency: answer.took}, err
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

// Follow probes the driver until ctx ends, or returns ErrChanged. A driver
// that exits is lost at once, and one that hangs when it has been silent for grace.
func (d *Driver) Follow(ctx context.Context, interval, grace time.Duration) error {
	for {
		since, cause := awaitLoss(ctx, d.Client, interval, grace, d.latency)
		if ctx.Err() != nil {
			return nil
		}
		klog.FromContext(ctx).Error(cause, "Lost the driver")
		d.lost.Store(&since)
		d.Notify()

		back, err := Await(ctx, d.Client)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil || !reflect.DeepEqual(back.Info, d.Info) {
			return ErrChanged
		}
		klog.FromContext(ctx).Info("The driver is back")
		d.latency = back.latency
		d.lost.Store(nil)
		d.Notify()
	}
}
