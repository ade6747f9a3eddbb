package inspect

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/validation"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// An inquiry gathers the evidence for one report. It reads each driver's state once.
type inquiry struct {
	*Inspector
	loaded map[string]*clusterState
	unread []string
}

func (i *Inspector) inquire(known ...*clusterState) *inquiry {
	q := &inquiry{Inspector: i, loaded: map[string]*clusterState{}}
	for _, s := range known {
		q.loaded[s.Driver] = s
	}
	return q
}

func (q *inquiry) api() typedcorev1.CoreV1Interface { return q.cluster.API.CoreV1() }

// forbidden notes what the user may not read, and reports whether that is the error.
func (q *inquiry) forbidden(err error, what string) bool {
	if apierrors.IsForbidden(err) {
		q.unread = append(q.unread, what+", which you may not read")
	}
	return apierrors.IsForbidden(err)
}

func (q *inquiry) stateFor(ctx context.Context, driver string) (s *clusterState, err error) {
	if q.loaded[driver] == nil {
		if s, err = q.stateOf(q.cluster.LoadForOne(ctx, driver)); err != nil {
			return nil, err
		}
		if s.Partial {
			q.unread = append(q.unread, tooMany)
		}
		q.loaded[driver] = s
	}
	return q.loaded[driver], nil
}

func (q *inquiry) warningsOn(ctx context.Context, object metav1.Object) (diagnosis.Warnings, error) {
	about := fields.Set{"involvedObject.uid": string(object.GetUID()), "type": corev1.EventTypeWarning}
	list, err := q.api().Events(cmp.Or(object.GetNamespace(), metav1.NamespaceDefault)).List(ctx, metav1.ListOptions{FieldSelector: about.String()})
	if q.forbidden(err, "events") {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("list events: %w", err)
	}
	return diagnosis.WarningsOn(object.GetUID(), list.Items), nil
}

// userOf returns a pod that mounts a claim, by preference one that has no node. It may be nil.
func (q *inquiry) userOf(ctx context.Context, pvc *corev1.PersistentVolumeClaim) (user *corev1.Pod, err error) {
	var only metav1.ListOptions
	if model.ClaimOf(pvc).Needs == 0 {
		only.FieldSelector = "status.phase=Pending" // A pod that runs bears only on a resize.
	}
	pods, err := q.api().Pods(pvc.Namespace).List(ctx, only)
	if q.forbidden(err, "pods") {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("list pods: %w", err)
	}
	for n := range pods.Items {
		if pod := model.PodOf(&pods.Items[n]); pod != nil && slices.Contains(pod.Claims, pvc.Name) && (user == nil || user.Spec.NodeName != "") {
			user = &pods.Items[n]
		}
	}
	return user, nil
}

func (q *inquiry) pod(ctx context.Context, object *corev1.Pod) (_ diagnosis.Finding, err error) {
	p := diagnosis.PodCase{Pod: model.PodOf(object), Now: time.Now()}
	if p.Pod == nil {
		return p.Finding(), nil
	}
	for _, name := range p.Pod.Claims {
		pvc, err := client.Get(ctx, q.api().PersistentVolumeClaims(object.Namespace), name)
		if err != nil {
			return diagnosis.Finding{}, err
		}
		if pvc == nil {
			p.Missing = name
			break
		}
		c, err := q.caseOf(ctx, pvc, object)
		if err != nil {
			return diagnosis.Finding{}, err
		}
		p.Claims = append(p.Claims, c)
	}
	if p.Pod.Pending {
		p.Warnings, err = q.warningsOn(ctx, object)
	}
	return p.Finding(), err
}

// caseOf gathers all about a claim, and a pod that mounts it, which may be nil.
func (q *inquiry) caseOf(ctx context.Context, pvc *corev1.PersistentVolumeClaim, pod *corev1.Pod) (c diagnosis.Case, err error) {
	c = diagnosis.Case{Now: time.Now(), Claim: model.ClaimOf(pvc), Lost: pvc.Status.Phase == corev1.ClaimLost, Finalizers: pvc.Finalizers}
	if pod != nil {
		c.Pod = model.PodOf(pod)
	}
	if c.Warnings, err = q.warningsOn(ctx, pvc); err != nil {
		return c, err
	}
	own := c
	if err = q.addCluster(ctx, &c, pvc, pod); q.forbidden(err, "the cluster's PVs, classes, Nodes and Leases") {
		own.Blind = true
		return own, nil
	}
	return c, err
}

func (q *inquiry) addCluster(ctx context.Context, c *diagnosis.Case, pvc *corev1.PersistentVolumeClaim, pod *corev1.Pod) error {
	driver, err := q.addVolume(ctx, c)
	if err != nil || driver == "" || len(validation.IsValidLabelValue(driver)) > 0 {
		return err
	}
	s, err := q.stateFor(ctx, driver)
	if err != nil {
		return err
	}
	if s.Partial {
		if err := q.includeClaim(ctx, s, pvc, pod); err != nil {
			return err
		}
	}
	if fresh := s.Claims.Get(c.Claim.Key()); fresh != nil && (fresh.Volume == "" || fresh.Bound) {
		c.Claim, c.PV = fresh, cmp.Or(s.Volumes.Get(fresh.Volume), c.PV)
	}
	if !s.serves(c) {
		return nil
	}
	c.Cluster = s.known
	if c.Claim.Pending() && s.Class(c.Claim.Class) != nil {
		if c.Hold, err = s.HoldOn(ctx, c.Claim); err != nil {
			return err
		}
		claims, _ := c.Colocated()
		c.Copied, c.SourceTrouble = s.Sources(ctx, q.cluster.Sources, claims)
	} else if !c.Claim.Bound {
		return nil
	}
	_, err = state.ChooseChecked(ctx, s.known.Running, func(check func(state.Choice) bool) state.Choice {
		choice := c.Choice()
		check(choice)
		return choice
	})
	return err
}

// addVolume reads the claim's PV or else its class, and returns the driver, which may be empty.
func (q *inquiry) addVolume(ctx context.Context, c *diagnosis.Case) (driver string, err error) {
	if c.Claim.Volume == "" {
		driver, err = q.cluster.DriverOf(ctx, c.Claim)
		c.Classless = driver == ""
		return driver, err
	}
	pv, err := client.Get(ctx, q.api().PersistentVolumes(), c.Claim.Volume)
	if pv == nil {
		return c.Claim.Provisioner, err
	}
	c.PV, c.PVCreated = model.VolumeOf(pv), pv.CreationTimestamp.Time
	return c.PV.Driver, nil
}

// serves reports whether there is any sign that the claim's driver has our sidecar.
func (s *clusterState) serves(c *diagnosis.Case) bool {
	class := s.Class(c.Claim.Class)
	namesOurLabels := class != nil && !class.Immediate() && class.Guarded()
	routed := c.PV != nil && c.PV.Route != "" && s.Origin(c.PV) != ""
	return s.Heartbeats.Len() > 0 || s.Coordinator.Holder != "" || routed || namesOurLabels
}
