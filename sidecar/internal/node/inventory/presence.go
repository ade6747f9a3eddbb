package inventory

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

var errDriverAway = errors.New("the driver does not answer")

// presence asks the driver which volumes it has. One listing serves many questions.
type presence struct {
	local *state.View

	mu     sync.Mutex
	ids    sets.Set[string]
	listed time.Time
}

func (p *presence) forget() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ids = nil
}

// list returns the driver's volumes, or nil if it cannot list them. Do not change the result.
func (p *presence) list(ctx context.Context) (sets.Set[string], error) {
	driver := p.local.Driver
	if !driver.Up() {
		return nil, errDriverAway
	}
	p.mu.Lock()
	ids := p.ids
	fresh := time.Since(p.listed) < gather
	p.mu.Unlock()
	if !driver.Can.List || (ids != nil && fresh) {
		return ids, nil
	}
	listed, err := driver.Client.VolumeIDs(ctx)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ids = sets.New(listed...)
	p.listed = time.Now()
	return p.ids, nil
}

// has reports whether the driver has a PV's volume, or at least does not deny it.
func (p *presence) has(ctx context.Context, pv *corev1.PersistentVolume) (bool, error) {
	source := pv.Spec.CSI
	ids, err := p.list(ctx)
	if errors.Is(err, errDriverAway) {
		return false, err
	}
	if ids.Has(source.VolumeHandle) {
		return true, nil
	}
	// The listing is missing, or may be from just before the volume was made.
	request := &csi.ValidateVolumeCapabilitiesRequest{VolumeId: source.VolumeHandle, VolumeContext: source.VolumeAttributes}
	if capability, err := volume.Capability(p.local.Driver.Can, pv); err == nil {
		request.VolumeCapabilities = append(request.VolumeCapabilities, capability)
	}
	if class := p.local.Class(pv.Spec.StorageClassName); class != nil {
		request.Parameters = class.Parameters
	}
	lacks, err := p.local.Driver.Client.Lacks(ctx, request)
	return !lacks && err == nil, err
}
