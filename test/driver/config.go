package driver

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
)

const (
	// PoolParameter is the StorageClass parameter that names a pool.
	PoolParameter = "pool"
	// DefaultPool serves the classes that name no pool.
	DefaultPool = "default"
)

// Config describes one node's driver. Name, NodeID and Dir are required.
type Config struct {
	Name   string
	NodeID string
	// Topology is the node's segment. Without one the driver lacks the
	// topology capability and reports none for its node or its volumes.
	Topology map[string]string
	// Dir holds all data and state.
	Dir string
	// Pools gives each pool's size in bytes. A pool not listed has no room.
	Pools map[string]int64
	// RequiredSecret must be among the secrets of each call that creates,
	// deletes or expands a volume.
	RequiredSecret map[string]string

	// Profile, one of [Profiles], has the driver behave like a real one. It may override the fields below.
	Profile string

	// StableIDs derives IDs from names alone, so that two nodes give one name
	// the same ID. Otherwise IDs are random.
	StableIDs bool
	// NodeExpansionRequired leaves the last step of an expansion to kubelet.
	NodeExpansionRequired bool
	// PublishUnpublish adds the PUBLISH_UNPUBLISH_VOLUME capability.
	PublishUnpublish bool

	// Each of these is a departure of a real driver's that no profile has.

	// WholeDisk describes every volume as having the size of its pool.
	WholeDisk bool
	// NamesAsIDs gives a volume its name for an ID.
	NamesAsIDs bool
	// IDsFromClaims derives an ID from the claim's name, which --extra-create-metadata
	// sends. A new name can then be answered with a volume that the node already has.
	IDsFromClaims bool
	// NoQuotas has a volume take as much of its pool as its files hold, whatever its size.
	NoQuotas bool
	// LeaveFailedClones answers Internal to a clone or restore that does not fit, and leaves it to fill the pool.
	LeaveFailedClones bool
	// RefuseRepeatedClones answers AlreadyExists when a clone or restore is asked for again.
	RefuseRepeatedClones bool
	// ConfirmAnyID has ValidateVolumeCapabilities confirm volumes that do not exist.
	ConfirmAnyID bool
	// ClaimsToStage offers STAGE_UNSTAGE_VOLUME, and not its calls. It is for tests without a real kubelet.
	ClaimsToStage bool

	// Each of these drops a capability, and the calls that it stands for.
	NoGetCapacity           bool
	NoListVolumes           bool
	NoClone                 bool
	NoSnapshots             bool
	NoControllerExpansion   bool
	NoModifyVolume          bool
	NoSingleNodeMultiWriter bool

	// NoSync skips fsync. State still survives kill -9, but not a power cut.
	NoSync bool
	// NoCallLog keeps no requests for [Calls], so that memory stays flat.
	NoCallLog bool
}

// AddFlags lets flags set the configuration. [Config.Args] is its inverse.
func (c *Config) AddFlags(flags *flag.FlagSet) {
	flags.StringVar(&c.Name, "name", "test.csi-node-provisioner.io", "CSI driver name")
	flags.StringVar(&c.NodeID, "node-id", os.Getenv("NODE_NAME"), "CSI node ID; defaults to $NODE_NAME")
	flags.StringVar(&c.Dir, "dir", "", "directory for data and state")
	flags.StringVar(&c.Profile, "profile", "", fmt.Sprint("behave like a real driver: one of ", Profiles()))
	flags.Func("topology", "`key=value` of this node's segment; repeatable", addPair(&c.Topology, parseText))
	flags.Func("pool", "`name=size` of a pool, such as default=10Gi; repeatable", addPair(&c.Pools, parseBytes))
	flags.Func("required-secret", "`key=value` that volume calls must carry; repeatable", addPair(&c.RequiredSecret, parseText))
	for _, s := range c.switches() {
		flags.BoolVar(s.on, s.flag, false, s.usage)
	}
}

// Args returns the testdriver flags that reproduce the configuration.
func (c Config) Args() []string {
	args := []string{"--name=" + c.Name, "--node-id=" + c.NodeID, "--dir=" + c.Dir, "--profile=" + c.Profile}
	args = appendPairs(args, "topology", c.Topology)
	args = appendPairs(args, "pool", c.Pools)
	args = appendPairs(args, "required-secret", c.RequiredSecret)
	for _, s := range c.switches() {
		if *s.on {
			args = append(args, "--"+s.flag)
		}
	}
	return args
}

type configSwitch struct {
	on          *bool
	flag, usage string
}

func (c *Config) switches() []configSwitch {
	return []configSwitch{
		{&c.StableIDs, "stable-ids", "derive IDs from names alone"},
		{&c.NodeExpansionRequired, "node-expansion-required", "have kubelet finish expansions"},
		{&c.PublishUnpublish, "publish-unpublish", "add PUBLISH_UNPUBLISH_VOLUME"},
		{&c.WholeDisk, "whole-disk", "describe every volume as having its pool's size"},
		{&c.NamesAsIDs, "names-as-ids", "use a volume's name as its ID"},
		{&c.IDsFromClaims, "ids-from-claims", "derive IDs from the names of claims"},
		{&c.NoQuotas, "no-quotas", "count what volumes hold, and not their sizes"},
		{&c.LeaveFailedClones, "leave-failed-clones", "leave a clone that does not fit, and answer Internal"},
		{&c.RefuseRepeatedClones, "refuse-repeated-clones", "answer AlreadyExists to a repeated clone"},
		{&c.ConfirmAnyID, "confirm-any-id", "have ValidateVolumeCapabilities confirm any ID"},
		{&c.NoGetCapacity, "no-get-capacity", "drop GET_CAPACITY"},
		{&c.NoListVolumes, "no-list-volumes", "drop LIST_VOLUMES"},
		{&c.NoClone, "no-clone", "drop CLONE_VOLUME"},
		{&c.NoSnapshots, "no-snapshots", "drop CREATE_DELETE_SNAPSHOT"},
		{&c.NoControllerExpansion, "no-controller-expansion", "drop the controller's EXPAND_VOLUME"},
		{&c.NoModifyVolume, "no-modify-volume", "drop MODIFY_VOLUME"},
		{&c.NoSingleNodeMultiWriter, "no-single-node-multi-writer", "drop SINGLE_NODE_MULTI_WRITER"},
		{&c.NoSync, "no-sync", "skip fsync, for benchmarks"},
	}
}

func addPair[V any](pairs *map[string]V, parse func(string) (V, error)) func(string) error {
	return func(arg string) error {
		key, text, ok := strings.Cut(arg, "=")
		if !ok || key == "" {
			return errors.New("want key=value")
		}
		value, err := parse(text)
		if err != nil {
			return err
		}
		if *pairs == nil {
			*pairs = map[string]V{}
		}
		(*pairs)[key] = value
		return nil
	}
}

func appendPairs[V any](args []string, name string, pairs map[string]V) []string {
	for key, value := range pairs {
		args = append(args, fmt.Sprintf("--%s=%s=%v", name, key, value))
	}
	return args
}

func parseText(text string) (string, error) { return text, nil }

func parseBytes(text string) (int64, error) {
	size, err := resource.ParseQuantity(text)
	return size.Value(), err
}
