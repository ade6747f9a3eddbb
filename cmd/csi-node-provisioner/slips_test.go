package main

import (
	"strings"
	"testing"
)

// typed runs a command line, in which "|" separates the words, with no cluster to reach.
func typed(t *testing.T, line string) (code int, output string) {
	t.Setenv("KUBECONFIG", t.TempDir()+"/absent")
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	var out strings.Builder
	code = run(t.Context(), strings.Split("csi-node-provisioner|"+line, "|"), &out, &out)
	return code, out.String()
}

func TestKindsAreSpelledAsForKubectl(t *testing.T) {
	for want, spellings := range map[kind]string{
		podKind:         "po pod Pods pods.v1 pods.v1. pod.",
		claimKind:       "pvc PVCs persistentvolumeclaim PersistentVolumeClaims",
		volumeKind:      "pv pvs persistentvolume persistentvolumes",
		nodeKind:        "no node NODES",
		statefulSetKind: "sts sts.apps statefulset.apps statefulsets.apps StatefulSet.v1.apps",
		deploymentKind:  "deploy deployment.apps deployments.apps deployments.v1.apps",
		snapshotKind:    "vs volumesnapshots.snapshot volumesnapshots.snapshot.storage.k8s.io volumesnapshot.v1.snapshot.storage.k8s.io",
	} {
		for spelling := range strings.FieldsSeq(spellings) {
			if got, err := parseTarget(" " + spelling + " / DB\u00a0\r"); got != (target{want, "db"}) {
				t.Errorf("%s is read as %v, %v", spelling, got, err)
			}
		}
	}
}

func TestMistypedTargetsAreToldTheirMistake(t *testing.T) {
	for text, says := range map[string]string{
		"data":                             "such as pvc/data",
		"pvc":                              "pvc/NAME",
		"pvc/shop/data":                    "pvc/data -n shop",
		"pod/pod/db":                       "more than a kind and a name",
		"pvc/data,logs":                    "cannot be the name",
		"statefulsets.apps.kruise.io/db":   "neither",
		"nodes.longhorn.io/worker":         "neither",
		"persistentvolumeclaims.apps/data": "neither",
	} {
		if _, err := parseTarget(text); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s gives %v, and not %q", text, err, says)
		}
	}
}

func TestDestinationIsANodeOrAny(t *testing.T) {
	for text, want := range map[string]string{"": "", " * ": "", " Worker-3": "worker-3", "nodes/worker-3": "worker-3", "no/b": "b"} {
		if got, err := parseDestination(text); got != want || err != nil {
			t.Errorf("%q is read as %q, %v", text, got, err)
		}
	}
}

func TestSlipsGetAMessageThatNamesTheCause(t *testing.T) {
	// What is well formed gets as far as looking for the cluster.
	const accepted = "there is no kubeconfig"
	for line, says := range map[string]string{
		"move|pvc/data|worker-3":              "--to worker-3",
		"move|pvc|data|worker-3":              "--to worker-3",
		"move|node/a|node/b":                  "--to node/b",
		"move|data":                           "pvc/data",
		"move|pod/db":                         "neither pvc/NAME nor node/NAME",
		"move|pvc/data|--to|pvc/other":        `--to: "pvc/other" is not node/NAME`,
		"move|pvc/data|--to|worker*":          "cannot be the name",
		"move|pvc/data|--to|":                 "--to is empty",
		"move|node/a|-n| ":                    "--namespace is empty",
		"move|node/a|-n|shop,blog":            "one namespace",
		"move|pvc/data|--wait|false":          "--wait=false",
		"move|pvc/data|--dry-run=maybe":       "true or false",
		"move|pvc/data|--dry-run=client":      accepted,
		"move|PVCs|Data|-o| JSON|-n| Shop":    accepted,
		"adopt|node/a|-y|False":               "--yes=false",
		"adopt|node/a|--yes|-n|shop":          "adopt covers all namespaces",
		"adopt|node/a|--yes|--driver|":        "--driver is empty",
		"cleanup|disk.example.com":            "--driver",
		"cleanup|--driver=d|--namespace=ops":  "cleanup covers all namespaces",
		"cleanup|--driver=d|--dry-run=server": accepted,
		"status|node/a":                       "explain node/a",
		"status|-n|shop":                      "--namespace has no effect",
		"coordinator|disk.example.com":        "give it with --driver",
		"--enable-capacity|false":             "--enable-capacity=false",
	} {
		if code, output := typed(t, line); code != 1 || !strings.Contains(output, says) {
			t.Errorf("%s exits with %d and prints %q, not %q", line, code, output, says)
		}
	}
}

func TestDryRunTakesKubectlsValues(t *testing.T) {
	for text, want := range map[string]dryRun{"true": true, "Client": true, "server": true, "none": false, "false": false} {
		got := !want
		if err := got.Set(text); got != want || err != nil {
			t.Errorf("%s is read as %v, %v", text, got, err)
		}
	}
}

func TestFlagOfAFeatureThatIsOffIsNoticed(t *testing.T) {
	for name, needed := range prerequisites {
		command := newRootCommand()
		if command.Flags().Lookup(name) == nil {
			command, _, _ = command.Find([]string{"coordinator"})
		}
		flags := command.Flags()
		if why := whyIdle(flags, flags.Lookup(name)); !strings.Contains(why, needed[0]) {
			t.Errorf("of --%s alone it says %q", name, why)
		}
		if err := flags.Set(needed[len(needed)-1], "true"); err != nil {
			t.Fatal(err)
		}
		if why := whyIdle(flags, flags.Lookup(name)); why != "" {
			t.Errorf("of --%s with its feature it says %q", name, why)
		}
	}
}
