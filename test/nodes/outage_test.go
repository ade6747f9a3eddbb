//go:build nodes

package nodes

import (
	"fmt"
	"os"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

func TestDriverRemovedFromOneNode(t *testing.T) {
	l := startLab(t)
	l.createClaim(t, newClaim("before"))
	l.createPod(t, "before", "before", requiring("node2"))
	l.awaitRunningOn(t, "before", "node2")
	l.write(t, "before", "written with a driver")

	_, err := l.kubectl("label", "node", "node2", "no-driver=true")
	check(t, err)
	l.awaitOffer(t, "node2", offer{})

	l.createClaim(t, newClaim("without"))
	l.createPod(t, "without", "without", preferring("node2"))
	l.awaitRunningOn(t, "without", "node1")
	l.write(t, "without", "written elsewhere")
	l.wantData(t, "without", "written elsewhere")
	l.wantData(t, "before", "written with a driver")

	// With the driver back, the node again makes volumes and deletes its old ones.
	_, err = l.kubectl("label", "node", "node2", "no-driver-")
	check(t, err)
	l.awaitOffer(t, "node2", offer{label: true, capacity: true, registered: true})
	l.createClaim(t, newClaim("after"))
	l.createPod(t, "after", "after", requiring("node2"))
	l.awaitRunningOn(t, "after", "node2")
	check(t, l.pods().Delete(t.Context(), "before", metav1.DeleteOptions{}))
	check(t, l.claims().Delete(t.Context(), "before", metav1.DeleteOptions{}))
	l.awaitErased(t, "node2", "written with a driver")
}

func TestDriverGetsItsSocketsBack(t *testing.T) {
	l := startLab(t)
	l.removeSockets(t, driverName)
	l.createClaim(t, newClaim("after"))
	l.createPod(t, "after", "after", requiring("node2"))
	l.awaitRunningOn(t, "after", "node2")
}

// removeSockets takes a driver's socket, and that of its registration, from every node.
// A pod that is deleted by force does so to its successor, which has started by the time that it ends.
func (l *lab) removeSockets(t testing.TB, driver string) {
	t.Helper()
	for _, m := range l.machines {
		for _, socket := range []string{"plugins/" + driver + "/csi.sock", "plugins_registry/" + driver + "-reg.sock"} {
			eventually(t, socket+" can be removed", func() error { return os.Remove(m.path("/var/lib/kubelet/" + socket)) })
		}
	}
}

// The node that dies is the coordinator's, so its standby must take over first.
// Until then the dead node looks healthy, and the scheduler picks it.
func TestNodePoweredOff(t *testing.T) {
	l := startLab(t)
	victim, survivor := l.coordinatorNodes(t)

	l.machines[victim].powerOff(t)
	l.createClaim(t, newClaim("stranded"))
	l.createPod(t, "stranded", "stranded", preferring(victim))

	l.awaitOffer(t, victim, offer{registered: true})
	l.awaitEvent(t, "stranded", "SidecarDown")
	l.awaitRunningOn(t, "stranded", survivor)
	l.write(t, "stranded", "rescued")
	l.wantData(t, "stranded", "rescued")
	l.awaitOffer(t, survivor, offer{label: true, capacity: true, registered: true})
}

// coordinatorNodes says where the two replicas of the coordinator run.
func (l *lab) coordinatorNodes(t testing.TB) (leader, standby string) {
	t.Helper()
	eventually(t, "a coordinator leads", func() error {
		lease, err := l.Client.CoordinationV1().Leases(releaseNamespace).Get(t.Context(), driverName+"-coordinator", metav1.GetOptions{})
		if err != nil {
			return err
		}
		holder := ptr.Deref(lease.Spec.HolderIdentity, "")
		for i, node := range nodeNames {
			if strings.HasPrefix(holder, l.releasePod(t, "coordinator", node)) {
				leader, standby = node, nodeNames[1-i]
				return nil
			}
		}
		return fmt.Errorf("the Lease is held by %q", holder)
	})
	return leader, standby
}
