package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/tools/clientcmd"
)

func newExplainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "explain (pod/NAME | pvc/NAME)",
		Short:   "Say why a pod or claim is waiting, and what to do",
		Example: "  csi-node-provisioner explain pod/db-0 -n shop",
		Args:    cobra.RangeArgs(1, 2),
	}
	cluster, format := addClusterFlags(cmd), addOutputFlag(cmd)
	cmd.ValidArgsFunction = completeTarget(cluster)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		kind, name, err := parseTarget(strings.Join(args, "/"))
		if err != nil {
			return err
		}
		namespace, _, err := cluster.Namespace()
		if err != nil {
			return err
		}
		inspector, err := newInspector(cluster)
		if err != nil {
			return err
		}
		explain := inspector.ExplainClaim
		if kind == "pod" {
			explain = inspector.ExplainPod
		}
		explanation, err := explain(cmd.Context(), namespace, name)
		if err != nil {
			return err
		}
		return format.print(cmd, explanation)
	}
	return cmd
}

// completeTarget offers the two kinds, and then the names of that kind. A shell
// has nowhere to show an error, so one means no offers.
func completeTarget(cluster clientcmd.ClientConfig) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) (offers []string, _ cobra.ShellCompDirective) {
		spelled, _, hasKind := strings.Cut(typed, "/")
		if !hasKind && len(args) == 0 {
			return []string{"pod/", "pvc/"}, cobra.ShellCompDirectiveNoSpace | cobra.ShellCompDirectiveNoFileComp
		}
		kind, _, err := parseTarget(spelled + "/any")
		config, configErr := cluster.ClientConfig()
		if err != nil || configErr != nil || len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		client, err := metadata.NewForConfig(config)
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		namespace, _, _ := cluster.Namespace()
		resource := corev1.SchemeGroupVersion.WithResource(map[string]string{"pod": "pods", "pvc": "persistentvolumeclaims"}[kind])
		if list, err := client.Resource(resource).Namespace(namespace).List(cmd.Context(), metav1.ListOptions{}); err == nil {
			for _, item := range list.Items {
				if offer := spelled + "/" + item.Name; strings.HasPrefix(offer, typed) {
					offers = append(offers, offer)
				}
			}
		}
		return offers, cobra.ShellCompDirectiveNoFileComp
	}
}

// parseTarget splits "pod/NAME" or "pvc/NAME", spelled in any way that kubectl
// takes, into "pod" or "pvc" and the name.
func parseTarget(target string) (kind, name string, err error) {
	kind, name, _ = strings.Cut(strings.TrimSpace(target), "/")
	switch strings.ToLower(kind) {
	case "po", "pod", "pods":
		kind = "pod"
	case "pvc", "pvcs", "persistentvolumeclaim", "persistentvolumeclaims":
		kind = "pvc"
	default:
		name = ""
	}
	if name == "" {
		return "", "", fmt.Errorf("%q is neither pod/NAME nor pvc/NAME", target)
	}
	return kind, name, nil
}
