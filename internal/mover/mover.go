// Package mover keeps one volume equal to another, from a pair of pods that talk over mutual TLS.
//
// The sender remembers what the target holds, and a pass sends what differs from that. Live passes repeat
// while the workload runs. The last pass comes on the coordinator's order, and both ends exit after it.
// Each end logs its [Status], which is all that the coordinator knows of them.
package mover

import (
	"flag"
	"fmt"
)

// Port is where a receiver listens.
const Port = "9812"

// The files in a mover's control directory. The key is derived from both halves, so the right to read Secrets does not give it away.
const (
	// SecretHalf comes from the move's Secret.
	SecretHalf = "tls.key"
	// RecordHalf comes from a ConfigMap, which no sidecar may read.
	RecordHalf = "salt"
	// OrderFile comes from an annotation of the sender's pod. It holds LastPass once the workload has stopped.
	OrderFile = "order"
)

// LastPass is the one order that a sender takes.
const LastPass = "last-pass"

// The limits of a tree. They bound a mover's memory and its open directories.
const (
	maxEntries = 10_000_000
	maxPath    = 8192
)

// A Config describes one end. A sender and its receiver get the same one, but for the paths.
type Config struct {
	// Name keeps a sender from the receiver of another volume or attempt.
	Name string
	// Address is the receiver's IP address.
	Address string
	// Path is the volume's directory or block device.
	Path       string
	ControlDir string
	Block      bool
	// Size is the volume's capacity, by which the size of a chunk is chosen.
	Size int64
	// Room is the most data that the target has space for, or zero if that is not known.
	Room int64
	// Bandwidth limits live passes. It is in bytes a second, or zero for no limit.
	Bandwidth int64
	// ReadAll has every pass read every file, whatever its times say.
	ReadAll bool
}

// AddFlags lets flags set the config. Args is its inverse.
func (c *Config) AddFlags(f *flag.FlagSet) {
	f.StringVar(&c.Name, "name", "", "name of the copy, the same at both ends")
	f.StringVar(&c.Address, "address", "", "IP address of the receiver")
	f.StringVar(&c.Path, "path", "", "directory or block device of the volume")
	f.StringVar(&c.ControlDir, "control-dir", "", "directory with "+SecretHalf+", "+RecordHalf+" and "+OrderFile)
	f.BoolVar(&c.Block, "block", false, "the volume is a block device")
	f.Int64Var(&c.Size, "size", 0, "capacity of the volume in bytes, the same at both ends")
	f.Int64Var(&c.Room, "room", 0, "most bytes of data that the target has space for; 0 if unknown")
	f.Int64Var(&c.Bandwidth, "bandwidth", 0, "most bytes to send in a second of a live pass; 0 for no limit")
	f.BoolVar(&c.ReadAll, "read-all", false, "read every file in every pass, whatever its times say")
}

// Args returns the flags that give the config.
func (c Config) Args() []string {
	return []string{
		"--name=" + c.Name,
		"--address=" + c.Address,
		"--path=" + c.Path,
		"--control-dir=" + c.ControlDir,
		fmt.Sprint("--block=", c.Block),
		fmt.Sprint("--size=", c.Size),
		fmt.Sprint("--room=", c.Room),
		fmt.Sprint("--bandwidth=", c.Bandwidth),
		fmt.Sprint("--read-all=", c.ReadAll),
	}
}
