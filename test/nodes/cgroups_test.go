//go:build nodes

package nodes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const cgroupRoot = "/sys/fs/cgroup"

// parentCgroups returns where the machines' cgroups go: one directory with
// cgroup v2, and one for each hierarchy with v1.
func parentCgroups() ([]string, error) {
	enabled, err := os.ReadFile(filepath.Join(cgroupRoot, "cgroup.subtree_control"))
	if err != nil {
		return ownCgroupsV1()
	}
	// Our own cgroup has processes, so v2 gives its children no controllers.
	for _, controller := range []string{"cpu", "memory", "pids"} {
		if !slices.Contains(strings.Fields(string(enabled)), controller) {
			return nil, fmt.Errorf("kubelet needs the %[1]s controller: write +%[1]s to %[2]s/cgroup.subtree_control", controller, cgroupRoot)
		}
	}
	return []string{cgroupRoot}, nil
}

// ownCgroupsV1 returns our own cgroups, whose limits then bind the machines too.
func ownCgroupsV1() ([]string, error) {
	memberships, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	var dirs []string
	for line := range strings.Lines(string(memberships)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		hierarchy := strings.TrimPrefix(fields[1], "name=")
		dir := filepath.Join(cgroupRoot, hierarchy, fields[2])
		if _, err := os.Stat(dir); hierarchy != "" && err == nil {
			dirs = append(dirs, dir)
		}
	}
	for _, controller := range []string{"memory", "pids"} {
		if !slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(dir+"/", cgroupRoot+"/"+controller+"/") }) {
			return nil, fmt.Errorf("the machines need the %s controller, of cgroup v1 or v2, at %s", controller, cgroupRoot)
		}
	}
	return dirs, nil
}

// makeCgroups makes a machine's cgroups, and returns their directories.
func makeCgroups(name string) ([]string, error) {
	parents, err := parentCgroups()
	if err != nil {
		return nil, err
	}
	var dirs []string
	for _, parent := range parents {
		dir := filepath.Join(parent, name)
		if err := os.Mkdir(dir, 0o755); err != nil {
			return nil, err
		}
		if err := errors.Join(fillCpuset(dir), setLimits(dir)); err != nil {
			return nil, err
		}
		dirs = append(dirs, dir)
	}
	return dirs, nil
}

// A machine's disk is memory too, and counts against its limit.
const (
	machineMemory    = 5 << 30
	machineProcesses = 4096
)

// setLimits writes those of a machine's limits that a cgroup has a file for.
func setLimits(dir string) error {
	limits := map[string]int64{"memory.max": machineMemory, "memory.limit_in_bytes": machineMemory, "pids.max": machineProcesses}
	for name, limit := range limits {
		file := filepath.Join(dir, name)
		if _, err := os.Stat(file); err != nil {
			continue
		}
		if err := os.WriteFile(file, []byte(strconv.FormatInt(limit, 10)), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// fillCpuset copies the parent's settings into a v1 cpuset, which starts empty
// and admits no process.
func fillCpuset(dir string) error {
	if !strings.HasPrefix(dir, cgroupRoot+"/cpuset/") {
		return nil
	}
	for _, setting := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(filepath.Dir(dir), setting))
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, setting), value, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// removeCgroups removes the cgroups named prefix-*, once their processes have gone.
func removeCgroups(prefix string) error {
	parents, err := parentCgroups()
	if err != nil {
		return err
	}
	var busy error
	err = wait.PollUntilContextTimeout(context.Background(), pollInterval, time.Minute, true, func(context.Context) (bool, error) {
		busy = nil
		for _, parent := range parents {
			busy = errors.Join(busy, removeChildren(parent, prefix+"-"))
		}
		return busy == nil, nil
	})
	return errors.Join(err, busy)
}

// removeChildren works from the leaves up. A cgroup's files cannot be unlinked, and need not be.
func removeChildren(parent, prefix string) error {
	entries, err := os.ReadDir(parent)
	for _, entry := range entries {
		if entry.IsDir() && strings.HasPrefix(entry.Name(), prefix) {
			child := filepath.Join(parent, entry.Name())
			err = errors.Join(err, removeChildren(child, ""), os.Remove(child))
		}
	}
	return err
}
