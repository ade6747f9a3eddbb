package inspect

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// tooMany is what a partial state leaves unread. The functions here add to such a state what bears on one object.
const tooMany = "other claims and PVs, which are too many"

// includeClaim adds a claim, its pod, that pod's other claims, their sources and all of their PVs.
func (q *inquiry) includeClaim(ctx context.Context, s *clusterState, pvc *corev1.PersistentVolumeClaim, pod *corev1.Pod) error {
	wanted := []string{pvc.Name}
	if pod != nil {
		wanted = append(wanted, model.AnyPodOf(pod).Claims...)
		if pod.Status.Phase == corev1.PodPending {
			s.Pods.Add(pod)
		}
	}
	for n := 0; n < len(wanted); n++ { // It grows by the sources.
		claim, err := q.addClaim(ctx, s, cache.Key(pvc.Namespace, wanted[n]))
		if err != nil {
			return err
		}
		if claim == nil {
			continue
		}
		if source := model.ClaimOf(claim).Source; source != nil && source.Kind == model.FromClaim && model.Unsupported(claim) == "" {
			wanted = append(wanted, source.Name)
		}
	}
	return nil
}

// addClaim adds a claim with its PV. It returns nil for one that does not exist, or that the state has already.
func (q *inquiry) addClaim(ctx context.Context, s *clusterState, key string) (*corev1.PersistentVolumeClaim, error) {
	if s.Claims.Get(key) != nil {
		return nil, nil
	}
	namespace, name, _ := strings.Cut(key, "/")
	claim, err := client.Get(ctx, q.api().PersistentVolumeClaims(namespace), name)
	if claim == nil {
		return nil, err
	}
	s.Claims.Add(claim)
	return claim, q.addPV(ctx, s, claim.Spec.VolumeName)
}

func (q *inquiry) addPV(ctx context.Context, s *clusterState, name string) error {
	if name == "" || s.Volumes.Get(name) != nil {
		return nil
	}
	pv, err := client.Get(ctx, q.api().PersistentVolumes(), name)
	if pv != nil {
		s.Volumes.Add(pv)
	}
	return err
}

// stateOfNode returns a state that has all that is on a node, or that waits for it.
func (q *inquiry) stateOfNode(ctx context.Context, driver, node string) (*clusterState, error) {
	s, err := q.stateOf(q.cluster.LoadForOne(ctx, driver))
	if err != nil || !s.Partial {
		return s, err
	}
	if h := s.Heartbeat(node); h != nil && len(h.UnmatchedIDs()) > 0 {
		return q.load(ctx, driver) // The PVs of such volumes could point anywhere.
	}
	q.unread = append(q.unread, tooMany)
	if err := q.includePVs(ctx, s, node); err != nil {
		return nil, err
	}
	return s, q.includeClaims(ctx, s, node)
}

func routedTo(node string) metav1.ListOptions {
	return metav1.ListOptions{LabelSelector: names.RouteLabel + "=" + names.Route(node)}
}

// includePVs adds those that are routed to a node. One that has no label yet may be there too, so it adds those as well.
func (q *inquiry) includePVs(ctx context.Context, s *clusterState, node string) error {
	unrouted := metav1.ListOptions{LabelSelector: "!" + names.RouteLabel, Limit: survey.ManyVolumes}
	for _, some := range []metav1.ListOptions{routedTo(node), unrouted} {
		pvs, err := q.api().PersistentVolumes().List(ctx, some)
		if err != nil {
			return fmt.Errorf("list PVs: %w", err)
		}
		for n := range pvs.Items {
			if model.VolumeOf(&pvs.Items[n]).Driver == s.Driver {
				s.Volumes.Add(&pvs.Items[n])
			}
		}
		s.lacksUnrouted = pvs.Continue != ""
	}
	for _, pv := range s.Volumes.List() {
		if err := q.addPV(ctx, s, pv.StandsFor()); err != nil {
			return err
		}
	}
	return nil
}

// includeClaims adds those that are routed to a node, those of its PVs, and those that the longest-waiting pods mount.
func (q *inquiry) includeClaims(ctx context.Context, s *clusterState, node string) error {
	claims, err := q.api().PersistentVolumeClaims(metav1.NamespaceAll).List(ctx, routedTo(node))
	if err != nil {
		return fmt.Errorf("list claims: %w", err)
	}
	for n := range claims.Items {
		s.Claims.Add(&claims.Items[n])
	}
	if err := s.Pods.Load(ctx); err != nil {
		return fmt.Errorf("list pods: %w", err)
	}
	wanted := sets.New[string]()
	ownerOf := s.Owners()
	for _, pv := range s.Volumes.List() {
		if pv.Bound && ownerOf(pv).Node == node {
			wanted.Insert(pv.Claim)
		}
	}
	pods := slices.SortedFunc(slices.Values(s.Pods.List()), model.OldestFirst)
	for _, pod := range pods[:min(len(pods), maxExplained)] {
		wanted.Insert(pod.ClaimKeys()...)
	}
	readers, ctx := errgroup.WithContext(ctx)
	readers.SetLimit(16)
	for key := range wanted {
		readers.Go(func() error {
			_, err := q.addClaim(ctx, s, key)
			return err
		})
	}
	return readers.Wait()
}
