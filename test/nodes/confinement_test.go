//go:build nodes

package nodes

import (
	"os/exec"
	"strconv"
	"testing"
)

// machineIsConfined checks, by reading alone, what keeps a machine from harming its host.
func machineIsConfined(t testing.TB, l *lab) {
	m := l.machines[nodeNames[0]]
	inside := func(script string) string {
		pid := strconv.Itoa(m.process.PID())
		out, err := output(exec.CommandContext(t.Context(), "nsenter", "--target", pid, "--mount", "--pid=/proc/"+pid+"/ns/pid_for_children", "sh", "-c", script))
		check(t, err)
		return out
	}
	for script, want := range map[string]string{
		"cat /sys/fs/cgroup/memory.max || cat /sys/fs/cgroup/memory/memory.limit_in_bytes":  strconv.Itoa(machineMemory),
		"cat /sys/fs/cgroup/pids.max || cat /sys/fs/cgroup/pids/pids.max":                   strconv.Itoa(machineProcesses),
		"df --output=size --block-size=1G / | tail -n 1":                                    "4",
		"find /proc/sys /sys/kernel -path /proc/sys/net -prune -o -type f -writable -print": "",
		"find /dev -type b ! -name 'loop*'":                                                 "",
	} {
		if got := inside(script); got != want {
			t.Errorf("%s prints %q, want %q", script, got, want)
		}
	}
}
