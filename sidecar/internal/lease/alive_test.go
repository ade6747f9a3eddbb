package lease

import (
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/apiconn"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func TestLiveReportNeedsARecentSignOfLife(t *testing.T) {
	// aged dates a Lease by the API server's clock and by its sender's.
	aged := func(lease *coordinationv1.Lease, byServer, bySender time.Duration) *coordinationv1.Lease {
		lease.ResourceVersion = "1"
		lease.ManagedFields = fakecluster.WrittenAt(time.Now().Add(-byServer))
		lease.Spec.RenewTime = new(metav1.NewMicroTime(time.Now().Add(-bySender)))
		return lease
	}
	beat := func(byServer, bySender time.Duration) runtime.Object {
		return aged(fakecluster.Heartbeat("a", model.Report{Vouches: []string{"pv"}}), byServer, bySender)
	}
	led := func(node string, age time.Duration) runtime.Object {
		lease := fakecluster.Heartbeat(NodeIdentity(node), model.Report{})
		lease.Name = names.CoordinatorLease(fakecluster.Driver)
		return aged(lease, age, age)
	}
	type leases = []runtime.Object
	for name, test := range map[string]struct {
		leases leases
		live   bool
	}{
		"no heartbeat":                 {leases{led("a", 0)}, false},
		"a fresh one":                  {leases{beat(0, 0)}, true},
		"an old one":                   {leases{beat(time.Hour, time.Hour)}, false},
		"the sender's clock is behind": {leases{beat(0, time.Hour)}, true},
		"the server's clock is behind": {leases{beat(time.Hour, 0)}, true},
		"it coordinates":               {leases{beat(time.Hour, time.Hour), led("a", 0)}, true},
		"it died as the coordinator":   {leases{beat(time.Hour, time.Hour), led("a", time.Hour)}, false},
		"another node coordinates":     {leases{beat(time.Hour, time.Hour), led("b", 0)}, false},
	} {
		api := fake.NewSimpleClientset(test.leases...).CoordinationV1().Leases(fakecluster.Namespace)
		report, err := LiveReport(t.Context(), api, &apiconn.Clock{}, fakecluster.Driver, "a")
		if err != nil || (report != nil) != test.live {
			t.Errorf("%s: report %+v, error %v", name, report, err)
		}
		if report != nil && len(report.Vouches) != 1 {
			t.Errorf("%s: %+v is not the heartbeat's report", name, report)
		}
	}
}
