package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"github.com/spf13/cobra"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

// explainReport is the output for several objects. One alone is printed bare.
type explainReport struct {
	Explanations []inspect.Explanation `json:"explanations"`
}

func (r explainReport) String() string { return joinPages(r.Explanations) }

func newExplainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain (KIND/NAME ... | KIND NAME ...)",
		Short: "Say why a pod, claim, volume or node is stuck, and what to do",
		Long: `Say why an object is as it is, and what to do if it is stuck.
KIND is pod, pvc, pv, statefulset, deployment, node or volumesnapshot, in any spelling that kubectl takes.`,
		Example: "  csi-node-provisioner explain pod/db-0 -n shop\n  csi-node-provisioner explain pvc data logs --exit-code",
		Args:    cobra.MinimumNArgs(1),
	}
	cluster, format := addClusterFlags(cmd), addOutputFlag(cmd)
	result := addExitCodeFlag(cmd, "any of the objects is stuck")
	cmd.ValidArgsFunction = completeTarget(cluster)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		inspector, err := newInspector(cluster)
		if err != nil {
			return err
		}
		namespace, _, err := cluster.Namespace()
		if err != nil {
			return err
		}
		var report explainReport
		var errs error
		targets := targetsOf(args)
		for _, target := range targets {
			var explanation inspect.Explanation
			kind, name, err := parseTarget(target)
			if err == nil {
				explanation, err = kind.explain(inspector, cmd.Context(), namespace, name)
			}
			if errs = errors.Join(errs, err); err == nil {
				report.Explanations = append(report.Explanations, explanation)
			}
		}
		if len(targets) == 1 && errs == nil {
			errs = format.print(cmd, report.Explanations[0])
		} else if len(report.Explanations) > 0 {
			errs = errors.Join(errs, format.print(cmd, report))
		}
		return cmp.Or(errs, result(slices.ContainsFunc(report.Explanations, func(e inspect.Explanation) bool { return e.Stuck })))
	}
	return cmd
}

// targetsOf turns both of kubectl's forms into KIND/NAME.
func targetsOf(args []string) (targets []string) {
	if len(args) == 1 || strings.Contains(args[0], "/") {
		return args
	}
	for _, name := range args[1:] {
		targets = append(targets, args[0]+"/"+name)
	}
	return targets
}

// completeTarget offers the kinds, and then the names of that kind. A shell
// has nowhere to show an error, so one means no offers.
func completeTarget(cluster clientcmd.ClientConfig) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) (offers []string, _ cobra.ShellCompDirective) {
		spelled, _, hasKind := strings.Cut(typed, "/")
		if !hasKind {
			return []string{"pod/", "pvc/", "pv/", "statefulset/", "deployment/", "node/", "volumesnapshot/"}, cobra.ShellCompDirectiveNoSpace | cobra.ShellCompDirectiveNoFileComp
		}
		kind, _, err := parseTarget(spelled + "/any")
		config, configErr := cluster.ClientConfig()
		if err != nil || configErr != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		client, err := metadata.NewForConfig(config)
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		namespace, _, _ := cluster.Namespace()
		if kind.resource.Resource == "nodes" || kind.resource.Resource == "persistentvolumes" {
			namespace = metav1.NamespaceNone
		}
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
	explain   explainer
}

type explainer func(i *inspect.Inspector, ctx context.Context, namespace, name string) (inspect.Explanation, error)

// unspaced adapts the explainer of a kind that has no namespace.
func unspaced(explain func(*inspect.Inspector, context.Context, string) (inspect.Explanation, error)) explainer {
	return func(i *inspect.Inspector, ctx context.Context, _, name string) (inspect.Explanation, error) {
		return explain(i, ctx, name)
	}
}

var targetKinds = []targetKind{
	{"po pod pods", corev1.SchemeGroupVersion.WithResource("pods"), (*inspect.Inspector).ExplainPod},
	{"pvc pvcs persistentvolumeclaim persistentvolumeclaims", corev1.SchemeGroupVersion.WithResource("persistentvolumeclaims"), (*inspect.Inspector).ExplainClaim},
	{"pv pvs persistentvolume persistentvolumes", corev1.SchemeGroupVersion.WithResource("persistentvolumes"), unspaced((*inspect.Inspector).ExplainVolume)},
	{"no node nodes", corev1.SchemeGroupVersion.WithResource("nodes"), unspaced((*inspect.Inspector).ExplainNode)},
	{"sts statefulset statefulsets statefulset.apps", appsv1.SchemeGroupVersion.WithResource("statefulsets"), (*inspect.Inspector).ExplainStatefulSet},
	{"deploy deployment deployments deployment.apps", appsv1.SchemeGroupVersion.WithResource("deployments"), (*inspect.Inspector).ExplainDeployment},
	{"vs volumesnapshot volumesnapshots volumesnapshot.snapshot.storage.k8s.io", snapshotv1.SchemeGroupVersion.WithResource("volumesnapshots"), (*inspect.Inspector).ExplainSnapshot},
}

// parseTarget splits "KIND/NAME".
func parseTarget(target string) (targetKind, string, error) {
	spelled, name, _ := strings.Cut(target, "/")
	for _, kind := range targetKinds {
		if name = strings.ToLower(strings.TrimSpace(name)); name != "" && slices.Contains(strings.Fields(kind.spellings), strings.ToLower(strings.TrimSpace(spelled))) {
			return kind, name, nil
		}
	}
	return targetKind{}, "", fmt.Errorf("%q is neither pod/NAME nor pvc/NAME, nor names a pv, statefulset, deployment, node or volumesnapshot in that way", target)
}
