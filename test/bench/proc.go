package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// A usage is what a process has consumed.
type usage struct{ cpuSeconds, receivedKiB float64 }

func (u usage) since(earlier usage) usage {
	return usage{u.cpuSeconds - earlier.cpuSeconds, u.receivedKiB - earlier.receivedKiB}
}

func usageOf(p *cluster.Process) (usage, error) {
	received, err := procField(procPath(p, "io"), "rchar:")
	if err != nil {
		return usage{}, err
	}
	threads, err := filepath.Glob(procPath(p, "task/*/schedstat"))
	u := usage{receivedKiB: received / 1024}
	for _, thread := range threads {
		// A thread that has just ended is no failure, and Go hardly ever ends one.
		if nanoseconds, err := procField(thread, ""); err == nil {
			u.cpuSeconds += nanoseconds / float64(time.Second)
		}
	}
	return u, err
}

// usages holds the usage of several processes.
type usages map[*cluster.Process]usage

func (u usages) cpuSeconds(processes ...*cluster.Process) (sum float64) {
	for _, p := range processes {
		sum += u[p].cpuSeconds
	}
	return sum
}

func usagesOf(processes ...*cluster.Process) (all usages, err error) {
	all = usages{}
	for _, p := range processes {
		if all[p], err = usageOf(p); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// costOf returns what each process consumes while work runs.
func costOf(work func() error, processes ...*cluster.Process) (usages, error) {
	before, err := usagesOf(processes...)
	if err != nil {
		return nil, err
	}
	if err := work(); err != nil {
		return nil, err
	}
	costs, err := usagesOf(processes...)
	for p, after := range costs {
		costs[p] = after.since(before[p])
	}
	return costs, err
}

func anonymousMiB(p *cluster.Process) (float64, error) {
	kib, err := procField(procPath(p, "status"), "RssAnon:")
	return kib / 1024, err
}

// watchPeak samples anonymous memory until stop is called. The kernel's own
// high-water mark would include the binary's pages.
func watchPeak(p *cluster.Process) (stop func() (peakMiB float64)) {
	peak := make(chan float64)
	go func() {
		for highest := 0.0; ; {
			if now, err := anonymousMiB(p); err == nil {
				highest = max(highest, now)
			}
			select {
			case peak <- highest:
				return
			case <-time.After(5 * time.Millisecond):
			}
		}
	}()
	return func() float64 { return <-peak }
}

// flagOf returns the value with which a process was given --name=.
func flagOf(p *cluster.Process, name string) (string, error) {
	line, err := os.ReadFile(procPath(p, "cmdline"))
	if err != nil {
		return "", err
	}
	for arg := range strings.SplitSeq(string(line), "\x00") {
		if value, ok := strings.CutPrefix(arg, "--"+name+"="); ok {
			return value, nil
		}
	}
	return "", fmt.Errorf("process %d has no --%s", p.PID(), name)
}

func procPath(p *cluster.Process, name string) string {
	return fmt.Sprintf("/proc/%d/%s", p.PID(), name)
}

// procField returns the number that follows label in a file.
func procField(path, label string) (float64, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(text), label)
	for field := range strings.FieldsSeq(rest) {
		return strconv.ParseFloat(field, 64)
	}
	return 0, fmt.Errorf("%s has no figure for %q", path, label)
}
