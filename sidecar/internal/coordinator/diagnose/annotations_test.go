package diagnose

import (
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func warnsOf(c *fakecluster.Cluster, objects ...runtime.Object) bool {
	c.Start(New(Options{View: c.View, Events: c.Events, Metrics: c.Metrics, Grace: time.Minute}).Run)
	c.Add(objects...)
	c.Pass(time.Second)
	return c.Said("data", names.InvalidAnnotation)
}

func TestMistypedRequestIsAnswered(t *testing.T) {
	type values = map[string]string
	for name, test := range map[string]struct {
		annotations, labels, onPV values
		driver                    string
		warns                     bool
	}{
		"no hyphen":        {annotations: values{names.Domain + "/moveto": "b"}, warns: true},
		"capitals":         {annotations: values{names.Domain + "/Move-To": "b"}, warns: true},
		"empty":            {annotations: values{names.MoveTo: " "}, warns: true},
		"short prefix":     {annotations: values{"csi-node-provisioner/move-to": "b"}, warns: true},
		"the class's":      {annotations: values{names.Move: "allowed"}, warns: true},
		"as a label":       {labels: values{names.MoveTo: "b"}, warns: true},
		"on the PV":        {onPV: values{names.MoveTo: "b"}, warns: true},
		"the PV's own":     {onPV: values{names.Domain + "/confirmdelete": "x"}, warns: true},
		"another driver's": {annotations: values{names.MoveTo: ""}, onPV: values{names.MoveTo: "b"}, driver: "other"},
		"correct": {
			annotations: values{names.MoveTo: "b", names.MoveStatus: "{}", names.StartAfresh: "true"},
			labels:      values{names.RouteLabel: "a"}, onPV: values{names.ConfirmDelete: "x", names.MovedBy: "m"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				pvc, pv := fakecluster.Bound("data", "a")
				pvc.Annotations, pvc.Labels, pv.Annotations = test.annotations, test.labels, test.onPV
				if test.driver != "" {
					pv.Spec.CSI.Driver = test.driver
				}
				if got := warnsOf(c, pv, pvc); got != test.warns {
					t.Errorf("it warns: %t", got)
				}
			})
		})
	}
}
