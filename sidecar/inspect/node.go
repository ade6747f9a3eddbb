package inspect

import (
	"context"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// ExplainNode says whether a node serves each of its drivers, and explains the claims that wait for it.
func (i *Inspector) ExplainNode(ctx context.Context, name string) (Explanation, error) {
	drivers, err := i.cluster.DriversOn(ctx, name)
	if err != nil {
		return Explanation{}, err
	}
	if len(drivers) == 0 {
		if _, err := i.cluster.API.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{}); err != nil {
			return Explanation{}, err
		}
	}
	e := explanationOf("node", "", name, diagnosis.Unheard(name))
	for n, driver := range drivers {
		one, err := i.explainNode(ctx, driver, name)
		if err != nil {
			return Explanation{}, err
		}
		if n > 0 {
			one.Cause, one.Items = e.Cause+" "+one.Cause, append(e.Items, one.Items...)
			if e.Stuck {
				one.Reason, one.Stuck, one.Advice = e.Reason, true, e.Advice
			}
		}
		e = one
	}
	return e, nil
}

func (i *Inspector) explainNode(ctx context.Context, driver, name string) (e Explanation, err error) {
	q := i.inquire()
	s, err := q.stateOfNode(ctx, driver, name)
	if err != nil {
		return e, err
	}
	q.loaded[driver] = s
	held, err := i.holdings(ctx, s)
	if err != nil {
		return e, err
	}
	node := s.nodeStatus(name, held)
	c := s.nodeCase(node)
	var items []Explanation
	for _, key := range node.Pending[:min(len(node.Pending), maxExplained)] {
		f, err := q.claimByKey(ctx, key)
		if apierrors.IsNotFound(err) {
			continue
		} else if err != nil {
			return e, err
		}
		namespace, claim, _ := strings.Cut(key, "/")
		c.Claims = append(c.Claims, f)
		items = append(items, explanationOf("pvc", namespace, claim, f))
	}
	pods, err := q.podsDown(ctx, s, s.known.PendingPods(func(claim *model.Claim) bool { return claim.Bound && s.NodeOf(claim) == name }))
	for _, pod := range pods {
		c.Pods = append(c.Pods, pod.finding)
		items = append(items, pod.Explanation)
	}
	f := c.Finding()
	e = q.explanation("node", "", name, f)
	e.Items = items
	e.Cause += describeHoldings(node, f.Reason == diagnosis.NodeReady, held.uncounted)
	return e, err
}

func (s *clusterState) nodeCase(node NodeStatus) diagnosis.NodeCase {
	c := diagnosis.NodeCase{Cluster: s.known, Name: node.Node, Drain: node.Drain, Volumes: node.Volumes, Found: node.found}
	if h := s.Heartbeat(node.Node); h != nil {
		c.Problems = s.problemsOf(h, false)
	}
	return c
}

// describeHoldings returns the sentences on what is on a node.
func describeHoldings(node NodeStatus, volumesSaid bool, uncounted string) (text string) {
	if !volumesSaid && node.Volumes > 0 {
		text += " It has " + model.Count(node.Volumes, "volume") + "."
	}
	if count, what := node.besides(); count > 0 {
		text += " It also has " + what + "."
	}
	if node.Empty {
		text += " It holds no data of this driver's."
	}
	if node.AtRisk {
		text += " An autoscaler may remove it with its data."
	}
	if node.Drain != nil && !node.Drain.Waiting {
		text += " " + strings.Replace(node.Drain.Cause, " is held ", " would be held ", 1)
	}
	if uncounted != "" {
		text += " Its " + uncounted + "."
	}
	return text
}
