package driver

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A profile is how one real driver departs from the CSI specification, or from
// the test driver's own habits. docs/drivers.md describes each.
type profile struct {
	// fullCode is the answer to a full pool, if that is not ResourceExhausted.
	fullCode codes.Code
	// onlyInternal answers Internal to every create that the pool refuses.
	onlyInternal bool
	// thin volumes take no room from their pool, and fail only once that is all but empty.
	thin bool
	// poolAsMaxVolume reports the pool's size as the largest volume, however full it is.
	poolAsMaxVolume bool
	// spaceBeforeName checks for room even when the volume exists.
	spaceBeforeName bool
	// noAffinity leaves a volume's topology out, and refuses to delete another node's volume.
	noAffinity bool
	// listsEphemeral adds an inline volume, which has no PV, to ListVolumes.
	listsEphemeral bool
	probeTime      time.Duration
	// configure sets the capabilities that differ.
	configure func(*Config)
}

// EphemeralID is the inline volume that the host-path profile lists.
const EphemeralID = "csi-6f1ed002ab5595859014ebf0951522d9a0b4c7f2c6e1d3a4b5c6d7e8f9012345"

func expandsOnNode(c *Config) { c.NoControllerExpansion, c.NodeExpansionRequired = true, true }

var profiles = map[string]profile{
	"compliant":   {},
	"scylla":      {fullCode: codes.OutOfRange, configure: func(c *Config) { c.NoListVolumes = true }},
	"kubevirt":    {fullCode: codes.Unknown, thin: true, poolAsMaxVolume: true, configure: func(c *Config) { c.StableIDs = true }},
	"metal-stack": {fullCode: codes.Unknown, configure: func(c *Config) { c.StableIDs = true; expandsOnNode(c) }},
	"democratic":  {onlyInternal: true, probeTime: 200 * time.Millisecond},
	"azure":       {noAffinity: true, configure: func(c *Config) { c.StableIDs = false; expandsOnNode(c) }},
	"rawfile":     {spaceBeforeName: true, configure: func(c *Config) { c.NoListVolumes = true }},
	"host-path":   {listsEphemeral: true},
}

// Profiles returns the values that Config.Profile can have.
func Profiles() []string { return slices.Sorted(maps.Keys(profiles)) }

// WithProfile returns the configuration as its profile leaves it.
func (c Config) WithProfile() (Config, error) {
	p, known := profiles[c.Profile]
	if !known && c.Profile != "" {
		return c, fmt.Errorf("profile %q is not one of %v", c.Profile, Profiles())
	}
	if p.configure != nil {
		p.configure(&c)
	}
	return c, nil
}

func (c Config) profile() profile { return profiles[c.Profile] }

// reword gives an error of the store's the code that the real driver would.
func (p profile) reword(err error) error {
	switch s := status.Convert(err); {
	case p.onlyInternal:
		return status.Error(codes.Internal, s.Message())
	case p.fullCode != codes.OK && s.Code() == codes.ResourceExhausted:
		return status.Error(p.fullCode, s.Message())
	}
	return err
}
