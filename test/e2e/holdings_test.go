package e2e

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// holdings and driverStatus are parts of the status command's JSON.
type (
	holdings struct {
		Node           string
		Volumes, Moves int
		Empty          bool
	}
	driverStatus struct {
		Nodes    []holdings
		Unpinned []string
	}
)

func (w *world) status() driverStatus {
	var report struct{ Drivers []driverStatus }
	w.check(json.Unmarshal([]byte(must(w.command("status", "--driver", w.driver, "-o", "json"))(w)), &report))
	return report.Drivers[0]
}

func (n *node) awaitHoldings(want holdings) {
	n.w.Helper()
	want.Node = n.name
	awaitEqual(n.w, "what status counts", func() holdings {
		nodes := n.w.status().Nodes
		return nodes[slices.IndexFunc(nodes, func(h holdings) bool { return h.Node == n.name })]
	}, want)
}

func TestStatusCountsAllThatIsOnANode(t *testing.T) {
	w := newWorld(t, "--audit-interval=1s", "--heartbeat-interval=3s")
	w.class(retained)
	empty, b := w.node("empty", "10Gi"), w.node("b", "10Gi", follower)
	madeBy := func(node string) func(*pv) {
		return func(v *pv) {
			v.Spec.CSI.VolumeAttributes["storage.kubernetes.io/csiProvisionerIdentity"] = "1-1-" + w.driver + "-" + node
		}
	}
	byHand := func(v *pv) { v.Annotations, v.Finalizers, v.Spec.CSI.VolumeAttributes = nil, nil, nil }
	w.legacy("by-hand", b, byHand)
	w.legacy("anywhere", b, byHand, func(v *pv) { v.Spec.NodeAffinity = nil })
	w.legacy("renamed", b, madeBy("old-name"))
	w.legacy("displaced", b, madeBy("gone"), func(v *pv) {
		v.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values = []string{"at-gone"}
	})
	w.bind("released", b)
	w.deleteClaim("released")
	forgotten := w.bind("forgotten", b)
	b.awaitRemembered(forgotten)
	w.deleteClaim("forgotten")
	w.deletePV(forgotten)
	must(b.driver.AddVolume(driver.Volume{Name: "stray", Bytes: 1}))(w)

	b.awaitHoldings(holdings{Volumes: 5})
	empty.awaitHoldings(holdings{Empty: true})
	w.awaitOutput([]string{"status", "--driver", w.driver}, "5+2", "node "+b.name+" has 2 volumes without a PV")
	w.awaitOutput([]string{"explain", "node/" + b.name}, "5 volumes", "2 volumes without a PV")
	w.awaitOutput([]string{"explain", "node/" + empty.name}, "holds no data")
}

func TestBothNodesOfAMoveAreCountedAndKept(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi", noTopology), w.node("b", "10Gi", noTopology)
	w.application("db", a, "data")
	awaitStop, goOn := w.stopBefore("Evicting")
	w.ask("data", b.name)
	awaitStop()
	for _, n := range []*node{a, b} {
		n.awaitHoldings(holdings{Volumes: 1, Moves: 1})
		w.eventually("the annotations on "+n.name, n.keptFromAutoscalers)
	}

	goOn()
	w.awaitPhase("data", "Done")
	w.awaitWriting("data", b)
	equal(w.world, "the affinity", w.awaitBound("data").Spec.NodeAffinity, affinityToHostname(b))
	a.awaitHoldings(holdings{Empty: true})
}
