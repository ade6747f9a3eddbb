package rbac

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	typed "k8s.io/client-go/kubernetes/typed/authorization/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
)

// A Reviewer follows a process's permissions over its life.
type Reviewer struct {
	API       typed.SelfSubjectAccessReviewsGetter
	Namespace func(*Feature) string
	// HasMoveAPI reports whether the CRD of VolumeMoves is installed.
	HasMoveAPI func() (bool, error)
	// Essential is what the process cannot do without.
	Essential *Feature
	Optional  []*Feature
	// Forbidden receives a value after one of the process's requests has been forbidden.
	Forbidden <-chan struct{}

	everAllowed sets.Set[*Feature]
}

// Await returns the grant once it allows the essential feature: roles are often applied along
// with their pods. It calls warn for each feature that was allowed earlier, and no longer is.
func (r *Reviewer) Await(ctx context.Context, warn func(lack string)) (grant Grant, err error) {
	err = loop.Persist(ctx, "Cannot start yet", func() (err error) {
		if grant, err = r.review(ctx); err != nil {
			return err
		}
		for _, f := range r.revoked(grant) {
			warn(grant.Lack(f))
		}
		if !grant.Allows(r.Essential) {
			return errors.New(grant.Lack(r.Essential))
		}
		return nil
	})
	for _, lack := range grant.Lacking() {
		klog.FromContext(ctx).Info("A permission is missing; restart after granting it", "effect", lack)
	}
	return grant, err
}

// AwaitChange returns true once the permissions differ from grant, and false if ctx ends. It asks
// after a request has been forbidden, for as long as something that was allowed is not, and while a CRD is missing.
func (r *Reviewer) AwaitChange(ctx context.Context, grant Grant) bool {
	const longestPause = time.Minute // Admission forbids requests too, and may go on doing so.
	for pause := time.Second; ; pause = min(2*pause, longestPause) {
		if len(r.revoked(grant)) == 0 && grant.Lack(Move) != noMoveAPI {
			quiet := time.Now()
			select {
			case <-r.Forbidden:
			case <-ctx.Done():
			}
			if time.Since(quiet) > longestPause {
				pause = time.Second
			}
		}
		if current, err := r.review(ctx); err == nil && !maps.Equal(current.lacks, grant.lacks) {
			return true
		}
		if !loop.Pause(ctx, pause) {
			return false
		}
	}
}

const noMoveAPI = "off: moving volumes; to turn it on, install the VolumeMove CRD from deploy/crds"

// Review asks about some features once.
func (r *Reviewer) Review(ctx context.Context, features ...*Feature) (Grant, error) {
	grant, err := review(ctx, r.API, r.Namespace, features...)
	if err != nil {
		return Grant{}, err
	}
	for _, f := range []*Feature{Move, SeeMoves} {
		if !grant.Allows(f) {
			continue
		}
		installed, err := r.HasMoveAPI()
		if err != nil {
			return Grant{}, fmt.Errorf("look for the VolumeMove CRD: %w", err)
		}
		if !installed {
			grant.lacks[f] = noMoveAPI
		}
	}
	return grant, nil
}

func (r *Reviewer) review(ctx context.Context) (Grant, error) {
	grant, err := r.Review(ctx, append([]*Feature{r.Essential}, r.Optional...)...)
	if r.everAllowed == nil {
		r.everAllowed = sets.New[*Feature]()
	}
	for f := range grant.lacks {
		if grant.Allows(f) {
			r.everAllowed.Insert(f)
		}
	}
	return grant, err
}

func (r *Reviewer) revoked(grant Grant) []*Feature {
	return slices.DeleteFunc(r.everAllowed.UnsortedList(), grant.Allows)
}
