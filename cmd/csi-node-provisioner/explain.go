package main

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

// explainReport is the output for several objects. One alone is printed bare.
type explainReport struct {
	Explanations []inspect.Explanation `json:"explanations"`
}

func (r explainReport) String() string { return joinPages(r.Explanations) }

func (r explainReport) stuck() bool {
	return slices.ContainsFunc(r.Explanations, func(e inspect.Explanation) bool { return e.Stuck })
}

type explainCommand struct {
	cluster  clientcmd.ClientConfig
	format   *output
	exitCode bool
}

func newExplainCommand() *cobra.Command {
	c := &explainCommand{}
	cmd := &cobra.Command{
		Use:   "explain (KIND/NAME ... | KIND NAME ...)",
		Short: "Say why a pod, claim, volume or node is stuck, and what to do",
		Long: `Say why an object is as it is, and what to do if it is stuck.
KIND is pod, pvc, pv, statefulset, deployment, node or volumesnapshot, in any spelling that kubectl takes.`,
		Example:           "  csi-node-provisioner explain pod/db-0 -n shop\n  csi-node-provisioner explain pvc data logs --exit-code",
		Args:              cobra.MinimumNArgs(1),
		Annotations:       map[string]string{takesNamespace: "true"},
		RunE:              c.run,
		ValidArgsFunction: c.complete,
	}
	c.cluster = addClusterFlags(cmd)
	c.format = addOutputFlag(cmd)
	addExitCodeFlag(cmd, &c.exitCode, "any of the objects is stuck")
	return cmd
}

// run explains what it can, although some of the objects cannot be read.
func (c *explainCommand) run(cmd *cobra.Command, args []string) error {
	inspector, err := connect(c.cluster, inspect.New)
	if err != nil {
		return err
	}
	namespace, _, err := c.cluster.Namespace()
	if err != nil {
		return err
	}
	var report explainReport
	var errs []error
	targets := splitTargets(args)
	for _, typed := range targets {
		explanation, err := explainTarget(cmd.Context(), inspector, namespace, typed)
		if err != nil {
			errs = append(errs, err)
			continue
		}
		report.Explanations = append(report.Explanations, explanation)
	}
	errs = append(errs, c.print(cmd, report, len(targets)))
	if err := errors.Join(errs...); err != nil {
		return err
	}
	if c.exitCode && report.stuck() {
		return errTrouble
	}
	return nil
}

func explainTarget(ctx context.Context, inspector *inspect.Inspector, namespace, typed string) (inspect.Explanation, error) {
	object, err := parseTarget(typed)
	if err != nil {
		return inspect.Explanation{}, err
	}
	switch object.kind {
	case podKind:
		return inspector.ExplainPod(ctx, namespace, object.name)
	case claimKind:
		return inspector.ExplainClaim(ctx, namespace, object.name)
	case volumeKind:
		return inspector.ExplainVolume(ctx, object.name)
	case nodeKind:
		return inspector.ExplainNode(ctx, object.name)
	case statefulSetKind:
		return inspector.ExplainStatefulSet(ctx, namespace, object.name)
	case deploymentKind:
		return inspector.ExplainDeployment(ctx, namespace, object.name)
	default:
		return inspector.ExplainSnapshot(ctx, namespace, object.name)
	}
}

func (c *explainCommand) print(cmd *cobra.Command, report explainReport, targets int) error {
	switch {
	case len(report.Explanations) == 0:
		return nil
	case targets == 1:
		return c.format.print(cmd, report.Explanations[0])
	}
	return c.format.print(cmd, report)
}

// complete offers the kinds, and then the names of that kind.
func (c *explainCommand) complete(cmd *cobra.Command, _ []string, typed string) (offers []string, _ cobra.ShellCompDirective) {
	spelling, _, hasKind := strings.Cut(typed, "/")
	if !hasKind {
		offers = []string{"pod/", "pvc/", "pv/", "statefulset/", "deployment/", "node/", "volumesnapshot/"}
		return offers, cobra.ShellCompDirectiveNoSpace | cobra.ShellCompDirectiveNoFileComp
	}
	for _, item := range c.objectsOf(cmd.Context(), spelling) {
		if offer := spelling + "/" + item.Name; strings.HasPrefix(offer, typed) {
			offers = append(offers, offer)
		}
	}
	return offers, cobra.ShellCompDirectiveNoFileComp
}

// objectsOf lists the objects of a kind. A shell has nowhere to show an error, so one means no objects.
func (c *explainCommand) objectsOf(ctx context.Context, spelling string) []metav1.PartialObjectMetadata {
	k, known := findKind(spelling)
	if !known {
		return nil
	}
	client, err := connect(c.cluster, metadata.NewForConfig)
	if err != nil {
		return nil
	}
	namespace := metav1.NamespaceNone
	if k.namespaced() {
		namespace, _, _ = c.cluster.Namespace()
	}
	list, err := client.Resource(k.resource()).Namespace(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil
	}
	return list.Items
}
