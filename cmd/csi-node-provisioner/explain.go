package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

func newExplainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "explain (pod/NAME | pvc/NAME | volumesnapshot/NAME)",
		Short:   "Say why a pod, claim or snapshot is waiting, and what to do",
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
		explanation, err := kind.explain(inspector, cmd.Context(), namespace, name)
		if err != nil {
			return err
		}
		return format.print(cmd, explanation)
	}
	return cmd
}

// completeTarget offers the kinds, and then the names of that kind. A shell
// has nowhere to show an error, so one means no offers.
func completeTarget(cluster clientcmd.ClientConfig) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) (offers []string, _ cobra.ShellCompDirective) {
		spelled, _, hasKind := strings.Cut(typed, "/")
		if !hasKind && len(args) == 0 {
			return []string{"pod/", "pvc/", "volumesnapshot/"}, cobra.ShellCompDirectiveNoSpace | cobra.ShellCompDirectiveNoFileComp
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
		if list, err := client.Resource(kind.resource).Namespace(namespace).List(cmd.Context(), metav1.ListOptions{}); err == nil {
			for _, item := range list.Items {
				if offer := spelled + "/" + item.Name; strings.HasPrefix(offer, typed) {
					offers = append(offers, offer)
				}
			}
		}
		return offers, cobra.ShellCompDirectiveNoFileComp
	}
}

// A targetKind is a kind of object that can be explained.
type targetKind struct {
	// spellings are those that kubectl takes.
	spellings string
	resource  schema.GroupVersionResource
	explain   func(i *inspect.Inspector, ctx context.Context, namespace, name string) (inspect.Explanation, error)
}

var targetKinds = []targetKind{
	{"po pod pods", corev1.SchemeGroupVersion.WithResource("pods"), (*inspect.Inspector).ExplainPod},
	{"pvc pvcs persistentvolumeclaim persistentvolumeclaims", corev1.SchemeGroupVersion.WithResource("persistentvolumeclaims"), (*inspect.Inspector).ExplainClaim},
	{"vs volumesnapshot volumesnapshots volumesnapshot.snapshot.storage.k8s.io", snapshotv1.SchemeGroupVersion.WithResource("volumesnapshots"), (*inspect.Inspector).ExplainSnapshot},
}

// parseTarget splits "KIND/NAME".
func parseTarget(target string) (targetKind, string, error) {
	spelled, name, _ := strings.Cut(target, "/")
	for _, kind := range targetKinds {
		if name = strings.TrimSpace(name); name != "" && slices.Contains(strings.Fields(kind.spellings), strings.ToLower(strings.TrimSpace(spelled))) {
			return kind, name, nil
		}
	}
	return targetKind{}, "", fmt.Errorf("%q is neither pod/NAME nor pvc/NAME nor volumesnapshot/NAME", target)
}
