// Package rbac finds out which features the process's RBAC rules allow, so
// that a missing rule turns one feature off and not the whole sidecar.
package rbac

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/authorization/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
)

// A Feature is something that needs permissions.
type Feature struct {
	name  string
	rules []rule
}

type rule struct {
	verbs           string
	group, resource string
	namespaced      bool
}

const (
	storage      = "storage.k8s.io"
	snapshot     = "snapshot.storage.k8s.io"
	coordination = "coordination.k8s.io"
)

// The features, with every rule that each needs.
var (
	Provision = &Feature{"provisioning", []rule{
		{verbs: "get list watch update", resource: "persistentvolumeclaims"},
		{verbs: "get list watch create patch delete", resource: "persistentvolumes"},
		{verbs: "list watch", resource: "nodes"},
		{verbs: "list watch", group: storage, resource: "storageclasses"},
	}}
	Heartbeat = &Feature{"heartbeats and routing", []rule{
		{verbs: "get list watch create update", group: coordination, resource: "leases", namespaced: true},
	}}
	Coordinate = &Feature{"coordinating", []rule{
		{verbs: "get list watch update", resource: "persistentvolumeclaims"},
		{verbs: "get list watch patch", resource: "persistentvolumes"},
		{verbs: "get list watch", resource: "nodes"},
		{verbs: "list watch", group: storage, resource: "storageclasses"},
		{verbs: "get list watch", group: storage, resource: "csinodes"},
		{verbs: "get list watch create update", group: coordination, resource: "leases", namespaced: true},
	}}
	PatchClaims = &Feature{"writing claims in one request", []rule{{verbs: "patch", resource: "persistentvolumeclaims"}}}
	LabelNodes  = &Feature{"node labels and the startup taint", []rule{
		{verbs: "patch", resource: "nodes"},
		{verbs: "list watch", group: storage, resource: "csinodes"},
	}}
	PublishCapacity = &Feature{"capacity tracking", []rule{
		{verbs: "list watch create update delete", group: storage, resource: "csistoragecapacities", namespaced: true},
	}}
	WithdrawCapacity = &Feature{"withdrawing dead nodes' capacity", []rule{
		{verbs: "list watch delete", group: storage, resource: "csistoragecapacities", namespaced: true},
	}}
	SeePods = &Feature{"placing a pod's claims together", []rule{{verbs: "get list watch", resource: "pods"}}}
	Resize  = &Feature{"volume expansion", []rule{{verbs: "patch", resource: "persistentvolumeclaims/status"}}}
	Modify  = &Feature{"changing volumes' attributes", []rule{
		{verbs: "patch", resource: "persistentvolumeclaims/status"},
		{verbs: "get", group: storage, resource: "volumeattributesclasses"},
	}}
	RouteSnapshots = &Feature{"sending snapshots to their nodes", []rule{
		{verbs: "get", group: snapshot, resource: "volumesnapshots"},
		{verbs: "list watch patch", group: snapshot, resource: "volumesnapshotcontents"},
	}}
	// EndMoves is enough to bring a move to its end, and SeeMoves for one that is a VolumeMove.
	EndMoves = &Feature{"ending moves", []rule{
		{verbs: "get create update delete", resource: "persistentvolumes"},
		{verbs: "patch", resource: "persistentvolumeclaims"},
		{verbs: "patch", resource: "persistentvolumeclaims/status"},
		{verbs: "get list watch", resource: "pods"},
		{verbs: "create", resource: "pods/eviction"},
		{verbs: "list", group: snapshot, resource: "volumesnapshotcontents"},
		{verbs: "get list watch create update delete", resource: "configmaps", namespaced: true},
		{verbs: "create delete", resource: "persistentvolumeclaims", namespaced: true},
		{verbs: "create delete", resource: "pods", namespaced: true},
		{verbs: "get", resource: "pods/log", namespaced: true},
		{verbs: "create delete", resource: "secrets", namespaced: true},
	}}
	SeeMoves = &Feature{"VolumeMoves", []rule{
		{verbs: "get list watch create update patch delete", group: v1alpha1.Resource.Group, resource: v1alpha1.Resource.Resource, namespaced: true},
		{verbs: "update", group: v1alpha1.Resource.Group, resource: v1alpha1.Resource.Resource + "/status", namespaced: true},
	}}
	Move = &Feature{"moving volumes", slices.Concat(EndMoves.rules, SeeMoves.rules, []rule{
		{verbs: "patch", resource: "pods", namespaced: true},
		{verbs: "list", group: "apps", resource: "statefulsets"},
		{verbs: "list", group: "apps", resource: "deployments"},
		{verbs: "get", group: "batch", resource: "jobs"},
	})}
	HoldDrains = &Feature{"holding drains", []rule{
		{verbs: "list watch create delete", resource: "pods", namespaced: true},
		{verbs: "list watch create delete", group: "policy", resource: "poddisruptionbudgets", namespaced: true},
		{verbs: "get", resource: "serviceaccounts", namespaced: true},
		{verbs: "patch", resource: "nodes"},
	}}
	Recover = &Feature{"recovery from lost nodes", []rule{
		{verbs: "delete", resource: "persistentvolumeclaims"},
		{verbs: "get delete", resource: "persistentvolumes"},
		{verbs: "delete", resource: "pods"},
	}}
)

// risks says what can happen to data while a feature is off.
var risks = map[*Feature]string{
	LabelNodes: "autoscalers may remove nodes that have volumes",
	HoldDrains: "a drain does not wait for a node's data",
}

// lack says which rules would turn f on.
func (f *Feature) lack(rules []string) string {
	sentence := fmt.Sprintf("off: %s; to turn it on, allow %s", f.name, strings.Join(rules, "; "))
	if risk := risks[f]; risk != "" {
		sentence += "; until then, " + risk
	}
	return sentence
}

// Lacks reports whether a problem says that f is off.
func (f *Feature) Lacks(problem string) bool { return strings.HasPrefix(problem, "off: "+f.name+";") }

// A Grant says which of the reviewed features are allowed.
type Grant struct {
	// lacks holds, for each feature that was reviewed, a sentence with the rules that would turn it on, or "".
	lacks map[*Feature]string
}

// Allows reports whether f was reviewed and is allowed.
func (g Grant) Allows(f *Feature) bool {
	lack, reviewed := g.lacks[f]
	return reviewed && lack == ""
}

// Lack says which rules would turn f on, or returns "".
func (g Grant) Lack(f *Feature) string { return g.lacks[f] }

// Lacking returns the Lack of each feature that is off.
func (g Grant) Lacking() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Values(g.lacks)), func(lack string) bool { return lack == "" })
}

// review asks the API server about each feature. Namespaced rules are checked in namespace(feature).
func review(ctx context.Context, api typed.SelfSubjectAccessReviewsGetter, namespace func(*Feature) string, features ...*Feature) (Grant, error) {
	grant := Grant{lacks: map[*Feature]string{}}
	a := asker{api: api, answers: map[authorizationv1.ResourceAttributes]bool{}}
	for _, feature := range features {
		var lacking []string
		for _, rule := range feature.rules {
			ask, where := rule.in(namespace(feature))
			denied, err := a.denied(ctx, ask, rule.verbs)
			if err != nil {
				return Grant{}, fmt.Errorf("review permissions for %s: %w", feature.name, err)
			}
			if len(denied) > 0 {
				lacking = append(lacking, strings.Join(denied, ", ")+" on "+where)
			}
		}
		grant.lacks[feature] = ""
		if len(lacking) > 0 {
			grant.lacks[feature] = feature.lack(lacking)
		}
	}
	return grant, nil
}

// An asker puts each question to the API server only once.
type asker struct {
	api     typed.SelfSubjectAccessReviewsGetter
	answers map[authorizationv1.ResourceAttributes]bool
}

// denied returns those of the verbs that are not allowed on a resource.
func (a asker) denied(ctx context.Context, ask authorizationv1.ResourceAttributes, verbs string) (denied []string, err error) {
	for verb := range strings.FieldsSeq(verbs) {
		ask.Verb = verb
		if _, asked := a.answers[ask]; !asked {
			question := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &ask}}
			answer, err := a.api.SelfSubjectAccessReviews().Create(ctx, question, metav1.CreateOptions{})
			if err != nil {
				return nil, err
			}
			a.answers[ask] = answer.Status.Allowed
		}
		if !a.answers[ask] {
			denied = append(denied, verb)
		}
	}
	return denied, nil
}

// in returns what the rule is about, for the API server and in words.
func (r rule) in(namespace string) (ask authorizationv1.ResourceAttributes, where string) {
	ask.Group = r.group
	where = strings.TrimSuffix(r.resource+"."+r.group, ".")
	ask.Resource, ask.Subresource, _ = strings.Cut(r.resource, "/")
	if r.namespaced {
		ask.Namespace = namespace
		where += " in namespace " + namespace
	}
	return ask, where
}
