package main

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"time"
)

type options struct {
	sidecar, peer, previous string
	only                    []string
	runs                    int
	timeout                 time.Duration
	profile, logs           string

	volumes, claims, nodes, samples                   int
	scaleVolumes, scaleNodes, crowdSize, scaleUpdates int
}

func parseOptions(args []string) (options, error) {
	var o options
	f := flag.NewFlagSet("bench", flag.ExitOnError)
	f.StringVar(&o.sidecar, "sidecar", "", "Our binary. By default it is built from this checkout.")
	f.StringVar(&o.peer, "peer", "", "An external-provisioner binary to compare with.")
	f.StringVar(&o.previous, "previous", "", "A binary of an earlier release of ours, to compare with as well as with --peer.")
	only := f.String("only", "memory,burst,defaults,pods,immediate-burst,latency", "Scenarios to run, out of "+scenarioNames()+".")
	f.DurationVar(&o.timeout, "timeout", 10*time.Minute, "Time limit of each wait.")
	f.StringVar(&o.profile, "profile", "", "Directory for profiles of an ordinary sidecar, the coordinator and the API server. Taking them adds to their figures.")
	f.StringVar(&o.logs, "logs", "", "Directory in which to keep the processes' logs.")
	for _, size := range o.sizes() {
		f.IntVar(size.value, size.flag, size.preset, size.usage)
	}
	if err := f.Parse(args); err != nil {
		return o, err
	}
	if f.NArg() > 0 {
		return o, fmt.Errorf("unexpected argument %q; choose scenarios with --only", f.Arg(0))
	}
	o.only = strings.Split(*only, ",")
	return o, o.validate()
}

type sizeFlag struct {
	value         *int
	flag          string
	preset, least int
	usage         string
}

func (o *options) sizes() []sizeFlag {
	return []sizeFlag{
		{&o.runs, "runs", 3, 1, "Runs to take the median of."},
		{&o.volumes, "volumes", 10_000, 2, "memory: volumes on other nodes."},
		{&o.claims, "claims", 600, 1, "Bursts: claims."},
		{&o.nodes, "nodes", 20, 2, "Bursts: nodes."},
		{&o.samples, "samples", 30, 1, "latency: claims of each kind in a run."},
		{&o.scaleVolumes, "scale-volumes", 100_000, 10 * (clients + 2), "scale: volumes on other nodes. A tenth of them is measured too."},
		{&o.scaleNodes, "scale-nodes", 200, 2, "scale: nodes with a sidecar."},
		{&o.crowdSize, "scale-pods", 600, 4, "scale: pods or grouped claims in the large burst. The small one has a quarter."},
		{&o.scaleUpdates, "scale-updates", 2000, clients, "scale: claim updates in each measurement of the API server."},
	}
}

func (o *options) validate() error {
	var errs []error
	for _, name := range o.only {
		if scenarios[name] == nil {
			errs = append(errs, fmt.Errorf("--only names %q, which is none of %s", name, scenarioNames()))
		}
	}
	for _, size := range o.sizes() {
		if *size.value < size.least {
			errs = append(errs, fmt.Errorf("--%s is %d, but must be at least %d", size.flag, *size.value, size.least))
		}
	}
	if o.previous != "" && o.peer == "" {
		errs = append(errs, errors.New("--previous needs --peer, which the targets refer to"))
	}
	for _, binary := range []string{o.sidecar, o.peer, o.previous} {
		if _, err := exec.LookPath(binary); binary != "" && err != nil {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

func scenarioNames() string { return strings.Join(slices.Sorted(maps.Keys(scenarios)), ", ") }
