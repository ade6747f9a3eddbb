//go:build nodes

package nodes

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"

	"golang.org/x/sys/unix"
)

// programs are those that the host must have, and where to get each.
var programs = []struct{ name, source string }{
	{"buildah", "the package buildah"},
	{"busybox", "the package busybox-static"},
	{"containerd", "the package containerd"},
	{"ctr", "the package containerd"},
	{"/usr/lib/cni/bridge", "the package containernetworking-plugins"},
	{"ip", "the package iproute2"},
	{"iptables", "the package iptables"},
	{"losetup", "the package mount"},
	{"rsync", "the package rsync"},
	{"runc", "the package runc"},
	{"unshare", "the package util-linux"},
	{"helm", "Helm and put it on the PATH"},
}

// checkHost reports all that the host lacks at once.
func checkHost() error {
	if os.Geteuid() != 0 {
		return errors.New("the real-kubelet tests make namespaces and mounts: run them as root")
	}
	var lacks []error
	for _, program := range programs {
		if _, err := exec.LookPath(program.name); err != nil {
			lacks = append(lacks, fmt.Errorf("%s is missing: install %s", program.name, program.source))
		}
	}
	if path, err := exec.LookPath("busybox"); err == nil && linksDynamically(path) {
		lacks = append(lacks, fmt.Errorf("%s needs shared libraries: install the package busybox-static", path))
	}
	_, err := parentCgroups()
	return errors.Join(append(lacks, err, checkRoom())...)
}

// checkRoom refuses a host that two full machines, a control plane and the images could exhaust.
func checkRoom() error {
	const neededMemory, neededDisk = 2*machineMemory + 2<<30, 4 << 30
	var host unix.Sysinfo_t
	var disk unix.Statfs_t
	if err := errors.Join(unix.Sysinfo(&host), unix.Statfs(os.TempDir(), &disk)); err != nil {
		return err
	}
	if memory := host.Totalram * uint64(host.Unit); memory < neededMemory {
		return fmt.Errorf("the host has %d MiB of memory, and needs %d", memory>>20, neededMemory>>20)
	}
	if free := disk.Bavail * uint64(disk.Bsize); free < neededDisk {
		return fmt.Errorf("%s has %d MiB free, and needs %d", os.TempDir(), free>>20, neededDisk>>20)
	}
	return nil
}

func linksDynamically(program string) bool {
	file, err := elf.Open(program)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	return slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
}
