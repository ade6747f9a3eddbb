package placement

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A Reason is a reason why a node cannot serve a request.
type Reason string

// The reasons. The explain command prints these names in its JSON.
const (
	None            Reason = ""
	SourceElsewhere Reason = "SourceElsewhere"
	VolumeElsewhere Reason = "VolumeElsewhere"
	TiedElsewhere   Reason = "TiedElsewhere"
	Unserved        Reason = "Unserved"
	NotAllowed      Reason = "NotAllowed"
	PodAffinity     Reason = "PodAffinity"
	Cordoned        Reason = "Cordoned"
	NotReady        Reason = "NotReady"
	Tainted         Reason = "Tainted"
	// Crowd means that other pods are in the way, by their requests or by anti-affinity.
	Crowd Reason = "Crowded"
	// Dedicated nodes have a taint that the claim's future pod may or may not tolerate.
	Dedicated Reason = "Dedicated"
	// Unmeasured nodes have not yet reported their capacity in a new class.
	Unmeasured Reason = "Unmeasured"
	NoRoom     Reason = "NoRoom"
)

// AboutStorage reports whether the node could not make the volumes, whichever pods they are for.
func (r Reason) AboutStorage() bool { return r == Unserved || r == Unmeasured || r == NoRoom }

// A Status is what Filter found for one node.
type Status struct {
	Node   string
	Reason Reason
	// Subject is the node, volume, class, pod or taint that is in the way.
	Subject string
	// Free and Needed go with NoRoom.
	Free, Needed int64
}

func (v Status) String() string {
	switch v.Reason {
	case SourceElsewhere:
		return "source is on node " + v.Subject
	case VolumeElsewhere:
		return fmt.Sprintf("the pod's volume %s is on another node", v.Subject)
	case TiedElsewhere:
		return "tied to claims on node " + v.Subject
	case Unserved, Crowd:
		return v.Subject
	case NotAllowed:
		return fmt.Sprintf("not in the allowedTopologies of class %s", v.Subject)
	case PodAffinity:
		return fmt.Sprintf("does not match the node selector, affinity or nodeName of pod %s", v.Subject)
	case Cordoned:
		return "cordoned"
	case NotReady:
		return "not ready"
	case Tainted, Dedicated:
		return "has the taint " + v.Subject
	case Unmeasured:
		return "has not reported on class " + v.Subject + " yet"
	case NoRoom:
		return fmt.Sprintf("%s free of %s needed", model.Size(v.Free), model.Size(v.Needed))
	default:
		return "fits"
	}
}

// Summary says in a sentence why none of the statuses is a fit.
func Summary(r Request, statuses []Status) string {
	var largest *Status
	counts := map[string]int{}
	for i, v := range statuses {
		switch {
		case v.Reason != NoRoom:
			counts[v.String()]++
		case largest == nil || cmp.Or(cmp.Compare(v.Free, largest.Free), cmp.Compare(largest.Node, v.Node)) > 0:
			largest = &statuses[i]
		}
	}
	var causes []string
	if largest != nil {
		causes = append(causes, fmt.Sprintf("the largest free space is %s, on node %s", model.Size(largest.Free), largest.Node))
	}
	commonest := slices.SortedFunc(maps.Keys(counts), func(a, b string) int { return cmp.Or(counts[b]-counts[a], cmp.Compare(a, b)) })
	for _, cause := range commonest[:min(len(commonest), 4)] {
		causes = append(causes, fmt.Sprintf("%s (%s)", cause, model.Count(counts[cause], "node")))
	}
	if len(causes) == 0 {
		causes = []string{"the cluster has no nodes"}
	}
	return fmt.Sprintf("No node can take the %s asked for: %s.", model.Size(r.Bytes()), strings.Join(causes, "; "))
}
