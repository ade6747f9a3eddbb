// Package rbac finds out which features the process's RBAC rules allow, so
// that a missing rule turns one feature off and not the whole sidecar.
package rbac

import (
	"context"
	"fmt"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/authorization/v1"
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
	coordination = "coordination.k8s.io"
)

// The features, with every rule that each needs.
var (
	Provision = &Feature{"provisioning", []rule{
		{verbs: "get list watch update", resource: "persistentvolumeclaims"},
		{verbs: "get list watch create patch delete", resource: "persistentvolumes"},
		{verbs: "watch", resource: "nodes"},
		{verbs: "watch", group: storage, resource: "storageclasses"},
	}}
	Heartbeat = &Feature{"heartbeats and routing", []rule{
		{verbs: "get watch create update", group: coordination, resource: "leases", namespaced: true},
	}}
	Coordinate = &Feature{"coordinating", []rule{
		{verbs: "get watch update", resource: "persistentvolumeclaims"},
		{verbs: "watch patch", resource: "persistentvolumes"},
		{verbs: "get list watch", resource: "nodes"},
		{verbs: "watch", group: storage, resource: "storageclasses"},
		{verbs: "get watch", group: storage, resource: "csinodes"},
		{verbs: "get watch create update", group: coordination, resource: "leases", namespaced: true},
	}}
	PatchClaims = &Feature{"writing claims in one request", []rule{{verbs: "patch", resource: "persistentvolumeclaims"}}}
	LabelNodes  = &Feature{"node labels and the startup taint", []rule{
		{verbs: "patch", resource: "nodes"},
		{verbs: "watch", group: storage, resource: "csinodes"},
	}}
	PublishCapacity = &Feature{"capacity tracking", []rule{
		{verbs: "watch create update delete", group: storage, resource: "csistoragecapacities", namespaced: true},
	}}
	WithdrawCapacity = &Feature{"withdrawing dead nodes' capacity", []rule{
		{verbs: "watch delete", group: storage, resource: "csistoragecapacities", namespaced: true},
	}}
	SeePods = &Feature{"placing a pod's claims together", []rule{{verbs: "get list watch", resource: "pods"}}}
	Resize  = &Feature{"volume expansion", []rule{{verbs: "patch", resource: "persistentvolumeclaims/status"}}}
	Recover = &Feature{"recovery from lost nodes", []rule{
		{verbs: "delete", resource: "persistentvolumeclaims"},
		{verbs: "get delete", resource: "persistentvolumes"},
		{verbs: "delete", resource: "pods"},
	}}
)

// Lacks reports whether a sentence from Grant.Lacking is about this feature.
func (f *Feature) Lacks(sentence string) bool { return strings.HasPrefix(sentence, "off: "+f.name+";") }

// A Grant says which of the reviewed features are allowed.
type Grant struct {
	allowed map[*Feature]bool
	// Lacking has a sentence for each feature that is off, with the rules that turn it on.
	Lacking []string
}

// Allows reports whether f was reviewed and is allowed.
func (g Grant) Allows(f *Feature) bool { return g.allowed[f] }

// Review asks the API server about each feature. Namespaced rules are checked
// in namespace(feature).
func Review(ctx context.Context, api typed.SelfSubjectAccessReviewsGetter, namespace func(*Feature) string, features ...*Feature) (Grant, error) {
	r := reviewer{api: api.SelfSubjectAccessReviews(), answers: map[authorizationv1.ResourceAttributes]bool{}}
	grant := Grant{allowed: map[*Feature]bool{}}
	for _, feature := range features {
		var lacking []string
		for _, rule := range feature.rules {
			sentence, err := r.lacking(ctx, rule, namespace(feature))
			if err != nil {
				return Grant{}, fmt.Errorf("review permissions for %s: %w", feature.name, err)
			}
			if sentence != "" {
				lacking = append(lacking, sentence)
			}
		}
		if grant.allowed[feature] = len(lacking) == 0; len(lacking) > 0 {
			grant.Lacking = append(grant.Lacking, fmt.Sprintf("off: %s; to turn it on, allow %s", feature.name, strings.Join(lacking, "; ")))
		}
	}
	return grant, nil
}

type reviewer struct {
	api     typed.SelfSubjectAccessReviewInterface
	answers map[authorizationv1.ResourceAttributes]bool
}

// lacking describes the part of a rule that is denied, or returns "".
func (r reviewer) lacking(ctx context.Context, rule rule, namespace string) (string, error) {
	ask := authorizationv1.ResourceAttributes{Group: rule.group}
	ask.Resource, ask.Subresource, _ = strings.Cut(rule.resource, "/")
	where := strings.TrimSuffix(rule.resource+"."+rule.group, ".")
	if rule.namespaced {
		ask.Namespace = namespace
		where += " in namespace " + namespace
	}
	var denied []string
	for ask.Verb = range strings.FieldsSeq(rule.verbs) {
		allowed, err := r.allowed(ctx, ask)
		if err != nil {
			return "", err
		}
		if !allowed {
			denied = append(denied, ask.Verb)
		}
	}
	if len(denied) == 0 {
		return "", nil
	}
	return strings.Join(denied, ", ") + " on " + where, nil
}

func (r reviewer) allowed(ctx context.Context, ask authorizationv1.ResourceAttributes) (bool, error) {
	if answer, asked := r.answers[ask]; asked {
		return answer, nil
	}
	review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &ask}}
	review, err := r.api.Create(ctx, review, metav1.CreateOptions{})
	if err != nil {
		return false, err
	}
	r.answers[ask] = review.Status.Allowed
	return review.Status.Allowed, nil
}
