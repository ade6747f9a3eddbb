//go:build nodes

package nodes

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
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
	if path, err := exec.LookPath("busybox"); err == nil && dynamic(path) {
		lacks = append(lacks, fmt.Errorf("%s needs shared libraries: install the package busybox-static", path))
	}
	_, err := parentCgroups()
	return errors.Join(append(lacks, err)...)
}

func dynamic(program string) bool {
	file, err := elf.Open(program)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	return slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
}
