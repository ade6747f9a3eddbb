package capacity

import (
	"cmp"
	"errors"
	"math"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A Reserve is the space that a node keeps out of what it offers in each pool.
type Reserve struct {
	bytes   int64
	percent float64
}

// ParseReserve reads a size such as "10Gi", or a percentage such as "5%". The empty text is none.
func ParseReserve(text string) (Reserve, error) {
	text = strings.Join(strings.Fields(text), "")
	if number, isPercent := strings.CutSuffix(text, "%"); isPercent {
		if percent, err := strconv.ParseFloat(number, 64); err == nil && percent >= 0 && percent < 100 {
			return Reserve{percent: percent}, nil
		}
		return Reserve{}, errors.New("a percentage must be at least 0% and below 100%")
	}
	size, err := resource.ParseQuantity(cmp.Or(text, "0"))
	// Kubernetes reads "500m" as half a byte, which nobody means.
	fractional := strings.HasSuffix(text, "m") || (size.Sign() > 0 && size.CmpInt64(1) < 0)
	if err != nil || size.Sign() < 0 || fractional {
		return Reserve{}, errors.New("it must be a size such as 10Gi or 500M, or a percentage such as 5%")
	}
	return Reserve{bytes: model.Bytes(&size)}, nil
}

// offer returns what to offer of a pool of which the node's volumes take used bytes.
func (r Reserve) offer(pool csiclient.Capacity, used int64) model.FreeSpace {
	// CSI does not tell a pool's size. Drivers whose volumes share a file system give it as the largest volume.
	size := float64(pool.Available) + float64(used)
	if pool.MaxVolume != nil && *pool.MaxVolume > pool.Available {
		size = float64(*pool.MaxVolume)
	}
	reserved := r.bytes + int64(min(math.Round(size*r.percent/100), math.MaxInt64/2))
	space := model.FreeSpace{Free: new(max(pool.Available-reserved, 0))}
	if pool.MaxVolume != nil {
		// Where there is a largest volume, the scheduler reads nothing else.
		space.Largest = new(min(*pool.MaxVolume, *space.Free))
	}
	return space
}
