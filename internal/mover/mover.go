// Package mover copies one volume between two pods, with rsync over mutual TLS.
//
// The receiver listens, and serves one sender. Each ends with an error unless the whole
// pass succeeded, so the two pods' phases are all the proof that the coordinator needs.
package mover

import (
	"errors"
	"flag"
	"fmt"
	"os/exec"
)

// Port is where a receiver listens.
const Port = "9812"

// The files in a key's directory. The key is derived from both, so the right to read Secrets does not give it away.
const (
	// SecretHalf comes from the move's Secret.
	SecretHalf = "tls.key"
	// RecordHalf comes from a ConfigMap, which no sidecar may read.
	RecordHalf = "salt"
)

// A Pass is one copy of one volume. Its sender and its receiver get the same one, but for the paths.
type Pass struct {
	// Name keeps a sender from the receiver of another volume or pass.
	Name string
	// Address is the receiver's IP address.
	Address string
	// Path is the volume's directory or block device, and KeyDir the directory of the move's key.
	Path, KeyDir string
	Block        bool
	// Final passes compare contents and not times, and fail if the source changes.
	Final bool
	// Bandwidth is in bytes a second, or zero for no limit.
	Bandwidth int64
	// Room is the most data that the target has space for, or zero if that is not known.
	Room int64

	meter *meter
}

// AddFlags lets flags set the pass. Args is its inverse.
func (p *Pass) AddFlags(f *flag.FlagSet) {
	f.StringVar(&p.Name, "name", "", "name of the pass, the same at both ends")
	f.StringVar(&p.Address, "address", "", "IP address of the receiver")
	f.StringVar(&p.Path, "path", "", "directory or block device of the volume")
	f.StringVar(&p.KeyDir, "key-dir", "", "directory with "+SecretHalf+" and "+RecordHalf)
	f.BoolVar(&p.Block, "block", false, "the volume is a block device")
	f.BoolVar(&p.Final, "final", false, "compare contents, and fail if the source changes")
	f.Int64Var(&p.Bandwidth, "bandwidth", 0, "most bytes to send in a second; 0 for no limit")
	f.Int64Var(&p.Room, "room", 0, "most bytes of data that the target has space for; 0 if unknown")
}

// Args returns the flags that give the pass.
func (p Pass) Args() []string {
	return []string{
		"--name=" + p.Name, "--address=" + p.Address, "--path=" + p.Path, "--key-dir=" + p.KeyDir,
		fmt.Sprint("--block=", p.Block), fmt.Sprint("--final=", p.Final), fmt.Sprint("--bandwidth=", p.Bandwidth), fmt.Sprint("--room=", p.Room),
	}
}

// rsync's exit codes for files that changed or vanished under it.
const (
	partialTransfer = 23
	filesVanished   = 24
)

// verdict turns the end of an rsync into the end of the pass. While the workload runs, files may come and go.
func (p Pass) verdict(err error) error {
	exit, exited := errors.AsType[*exec.ExitError](err)
	if err == nil || (exited && !p.Final && (exit.ExitCode() == partialTransfer || exit.ExitCode() == filesVanished)) {
		return nil
	}
	return fmt.Errorf("rsync: %w", err)
}

// rsyncFlags returns the flags that both ends need. Each works them out for itself.
func (p Pass) rsyncFlags() []string {
	// In place, so that a full volume needs no room for a second copy of a file.
	flags := []string{"--inplace", "--no-whole-file"}
	if p.Final || p.Block {
		flags = append(flags, "--ignore-times")
	}
	if p.Block {
		return append(flags, "--write-devices")
	}
	return append(flags,
		"--archive", "--hard-links", "--acls", "--xattrs", "--sparse", "--numeric-ids", "--super", "--modify-window=-1", "--delete-before")
}

// rsyncPath returns the path as rsync must be given it. With the slash, a directory's own metadata is copied too.
func (p Pass) rsyncPath() string {
	if p.Block {
		return p.Path
	}
	return p.Path + "/"
}
