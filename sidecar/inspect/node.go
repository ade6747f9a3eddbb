package inspect

import (
	"context"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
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
	e := stuck("NoSidecar", "If it should have volumes, check that the driver's pod runs there.", "No sidecar has sent a heartbeat from node %s.", name)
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
	e.Object = "node/" + name
	return e, nil
}

func (i *Inspector) explainNode(ctx context.Context, driver, name string) (e Explanation, err error) {
	s, err := i.load(ctx, driver)
	if err != nil {
		return e, err
	}
	held, err := i.holdings(ctx, s)
	if err != nil {
		return e, err
	}
	node := s.nodeStatus(name, held)
	var items []Explanation
	for _, key := range node.Pending[:min(len(node.Pending), maxExplained)] {
		namespace, claim, _ := strings.Cut(key, "/")
		item, err := i.explainNamedClaim(ctx, namespace, claim, map[string]*clusterState{driver: s})
		if err == nil {
			items = append(items, item)
		} else if !apierrors.IsNotFound(err) {
			return e, err
		}
	}
	e = s.judgeNode(node, summarize(items, "pending claim"))
	if d := node.Drain; d != nil && d.Waiting && e.Stuck {
		e.Cause += " " + d.Cause
		e.Advice += " " + d.Advice
	} else if d != nil && d.Waiting {
		e = Explanation{Reason: "DrainHeld", Stuck: d.Stuck, Cause: d.Cause, Advice: d.Advice}
	}
	e.Items = items
	e.Cause += describeHoldings(node, e.Reason == nodeReady, held.uncounted)
	return e, nil
}

// nodeReady is the one verdict that says how many volumes the node has.
const nodeReady = "NodeReady"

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

func (s *clusterState) judgeNode(node NodeStatus, claims Explanation) Explanation {
	var problems []string
	if h := s.Heartbeat(node.Node); h != nil {
		problems = s.problemsOf(h, false)
	}
	switch {
	case !node.Ready && node.State != string(placement.Failing):
		return stuck("NodeUnserved", "Start the driver and its sidecar on that node.", "Node %s does not serve driver %s: %s.", node.Node, s.Driver, node.State)
	case !node.Ready:
		return stuck("NodeFailing", "Mend the disk or the driver, and the node takes claims again.", "Node %s %s.", node.Node, strings.Join(problems, "; "))
	case len(node.Missing) > 0:
		return stuck("VolumeMissing", "Restore the disk, or delete their claims.", "Driver %s on node %s lacks the volumes of %s.", s.Driver, node.Node, strings.Join(node.Missing, ", "))
	case len(node.Displaced) > 0:
		return stuck("VolumeDisplaced", "Run: "+owner.AdoptCommand(node.Node), "Node %s has %s whose PVs point elsewhere.", node.Node, model.Count(len(node.Displaced), "volume"))
	case claims.Stuck:
		return claims
	}
	e := fine(nodeReady, "Node %s serves driver %s, with %s and %s.", node.Node, s.Driver, model.Count(node.Volumes, "volume"), model.Count(len(node.Pending), "pending claim"))
	e.Advice = strings.Join(problems, "; ")
	return e
}
