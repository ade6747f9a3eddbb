package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

// addClusterFlags gives cmd kubectl's flags for choosing a cluster. They come
// from client-go, as cli-runtime's would cost every sidecar its memory.
func addClusterFlags(cmd *cobra.Command) clientcmd.ClientConfig {
	rules, overrides := clientcmd.NewDefaultClientConfigLoadingRules(), &clientcmd.ConfigOverrides{}
	names := clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	cmd.Flags().StringVar(&rules.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "", "Path to the kubeconfig file to use")
	clientcmd.BindOverrideFlags(overrides, cmd.Flags(), names)
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
}

func newInspector(cluster clientcmd.ClientConfig) (*inspect.Inspector, error) {
	config, err := cluster.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("there is no kubeconfig; give --kubeconfig, set KUBECONFIG, or create ~/.kube/config")
	} else if missing, isMissing := errors.AsType[*fs.PathError](err); isMissing && errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the kubeconfig %s does not exist", missing.Path)
	} else if err != nil {
		return nil, err
	}
	return inspect.New(config)
}

// errTrouble ends a command whose report has said what is wrong, with an exit code that no other error has.
var errTrouble = errors.New("the report shows trouble")

// addExitCodeFlag returns a function that gives the command's result, from whether its report shows trouble.
func addExitCodeFlag(cmd *cobra.Command, trouble string) func(bool) error {
	wanted := cmd.Flags().Bool("exit-code", false, "Exit with 2 if "+trouble)
	return func(found bool) error {
		if found && *wanted {
			return errTrouble
		}
		return nil
	}
}

// knownDrivers returns the drivers as the cluster spells them.
func knownDrivers(ctx context.Context, inspector *inspect.Inspector, typed []string) (drivers []string, err error) {
	for _, name := range typed {
		if name, err = inspector.FindDriver(ctx, name); err != nil {
			return nil, err
		}
		drivers = append(drivers, name)
	}
	return drivers, nil
}

// An output is the value of -o.
type output string

func addOutputFlag(cmd *cobra.Command) *output {
	o := new(output("text"))
	cmd.Flags().VarP(o, "output", "o", "Output format: text or json")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"text", "json"}, cobra.ShellCompDirectiveNoFileComp)))
	return o
}

func (o *output) String() string { return string(*o) }
func (*output) Type() string     { return "format" }

func (o *output) Set(value string) error {
	if value = strings.ToLower(value); value != "text" && value != "json" {
		return errors.New("it must be text or json")
	}
	*o = output(value)
	return nil
}

func (o *output) print(cmd *cobra.Command, report fmt.Stringer) error {
	if *o == "json" {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		return encoder.Encode(report)
	}
	_, err := fmt.Fprint(cmd.OutOrStdout(), report)
	return err
}
