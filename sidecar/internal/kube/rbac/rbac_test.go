package rbac

import (
	"context"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/authorization/v1"
)

// An authorizer allows all but one verb on one resource, and counts the questions.
type authorizer struct {
	denied string
	asked  map[authorizationv1.ResourceAttributes]int
}

type accessReview = authorizationv1.SelfSubjectAccessReview

func (a *authorizer) SelfSubjectAccessReviews() typed.SelfSubjectAccessReviewInterface { return a }

func (a *authorizer) Create(_ context.Context, question *accessReview, _ metav1.CreateOptions) (*accessReview, error) {
	ask := *question.Spec.ResourceAttributes
	a.asked[ask]++
	allowed := ask.Verb+" "+filepath.Join(ask.Namespace, ask.Resource, ask.Subresource) != a.denied
	return &accessReview{Status: authorizationv1.SubjectAccessReviewStatus{Allowed: allowed}}, nil
}

func newReviewer(denied string) (*Reviewer, *authorizer) {
	a := &authorizer{denied: denied, asked: map[authorizationv1.ResourceAttributes]int{}}
	return &Reviewer{
		API: a, Namespace: func(*Feature) string { return "storage" },
		Essential: Provision, Optional: []*Feature{Heartbeat, PatchClaims, Resize, Recover},
	}, a
}

func TestMissingRuleTurnsOffOnlyItsFeature(t *testing.T) {
	for denied, want := range map[string]string{
		"update storage/leases":               "off: heartbeats and routing; to turn it on, allow update on leases.coordination.k8s.io in namespace storage",
		"patch persistentvolumeclaims/status": "off: volume expansion; to turn it on, allow patch on persistentvolumeclaims/status",
	} {
		r, a := newReviewer(denied)
		grant, err := r.review(t.Context())
		if err != nil || !slices.Equal(grant.Lacking(), []string{want}) {
			t.Errorf("without %s, it lacks %q, with error %v", denied, grant.Lacking(), err)
		}
		if !grant.Allows(PatchClaims) || grant.Allows(Move) {
			t.Error("it must allow what was granted, and nothing that was not reviewed")
		}
		for ask, times := range a.asked {
			if times > 1 {
				t.Errorf("it asked %d times about %+v", times, ask)
			}
		}
	}
}

func TestNothingStartsWithoutTheEssentialFeature(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, _ := newReviewer("create persistentvolumes")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := r.Await(ctx, func(lack string) { t.Errorf("revoked, but never allowed: %s", lack) }); err == nil {
			t.Error("it started")
		}
	})
}

func TestRevokedRuleIsNoticedAndSoIsItsReturn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, a := newReviewer("")
		forbidden := make(chan struct{}, 1)
		r.Forbidden = forbidden
		var warnings []string
		await := func() Grant {
			grant, err := r.Await(t.Context(), func(lack string) { warnings = append(warnings, lack) })
			if err != nil {
				t.Fatal(err)
			}
			return grant
		}
		changes := func(grant Grant) bool {
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
			defer cancel()
			return r.AwaitChange(ctx, grant)
		}

		grant := await()
		forbidden <- struct{}{}
		if changes(grant) {
			t.Fatal("a refusal by admission counts as a change")
		}
		a.denied = "delete pods"
		forbidden <- struct{}{}
		if !changes(grant) {
			t.Fatal("the loss went unnoticed")
		}
		grant = await()
		if grant.Allows(Recover) || !slices.Equal(warnings, []string{grant.Lack(Recover)}) {
			t.Fatalf("it warned of %q", warnings)
		}
		a.denied = ""
		if !changes(grant) {
			t.Error("the return went unnoticed")
		}
	})
}
