package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"

	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// addClusterFlags gives cmd kubectl's flags for choosing a cluster, and has its flags checked. They come
// from client-go, as cli-runtime's would cost every sidecar its memory.
func addClusterFlags(cmd *cobra.Command) clientcmd.ClientConfig {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	overrides := &clientcmd.ConfigOverrides{}
	names := clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	cmd.Flags().StringVar(&rules.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "", "Path to the kubeconfig file to use")
	clientcmd.BindOverrideFlags(overrides, cmd.Flags(), names)
	cmd.PreRunE = checkFlags
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
}

// connect builds a client of the cluster that the flags choose.
func connect[T any](cluster clientcmd.ClientConfig, build func(*rest.Config) (T, error)) (client T, err error) {
	config, err := cluster.ClientConfig()
	unreadable, isPathError := errors.AsType[*fs.PathError](err)
	switch {
	case clientcmd.IsEmptyConfig(err):
		return client, errors.New("there is no kubeconfig; give --kubeconfig, set KUBECONFIG, or create ~/.kube/config")
	case isPathError && errors.Is(err, fs.ErrNotExist):
		return client, fmt.Errorf("the kubeconfig %s does not exist", unreadable.Path)
	case err != nil:
		return client, err
	}
	return build(config)
}

// errTrouble ends a command whose report has said what is wrong, with an exit code that no other error has.
var errTrouble = errors.New("the report shows trouble")

func addExitCodeFlag(cmd *cobra.Command, on *bool, trouble string) {
	cmd.Flags().BoolVar(on, "exit-code", false, "Exit with 2 if "+trouble)
}

// An output is the value of -o.
type output string

func addOutputFlag(cmd *cobra.Command) *output {
	o := new(output("text"))
	cmd.Flags().VarP(o, "output", "o", "Output format: text or json")
	formats := cobra.FixedCompletions([]string{"text", "json"}, cobra.ShellCompDirectiveNoFileComp)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("output", formats))
	return o
}

func (o *output) String() string { return string(*o) }
func (*output) Type() string     { return "format" }

func (o *output) Set(value string) error {
	value = normalize(value)
	if value != "text" && value != "json" {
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
