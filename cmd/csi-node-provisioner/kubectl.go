package main

import (
	"encoding/json"
	"errors"
	"fmt"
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
	if err != nil {
		return nil, err
	}
	return inspect.New(config)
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
