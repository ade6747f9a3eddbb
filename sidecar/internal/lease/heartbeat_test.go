package lease

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/validation"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func TestOversizedReportStillFitsALease(t *testing.T) {
	for classes, refused := range map[int]bool{3000: false, 6000: true} {
		report := model.Report{State: model.Ready, Space: map[string]model.FreeSpace{}, InService: []string{"pv"}}
		for i := range classes {
			report.Space[fmt.Sprint("local-class-", i)] = model.FreeSpace{Free: new(int64(1 << 42)), Largest: new(int64(1 << 42))}
		}
		encoded := encode(report)
		if err := validation.ValidateAnnotationsSize(map[string]string{names.Report: encoded}); err != nil {
			t.Errorf("%d classes: %v", classes, err)
		}
		if strings.Contains(encoded, "over the limit") != refused || !strings.Contains(encoded, `"inService":["pv"]`) {
			t.Errorf("%d classes: %.300s", classes, encoded)
		}
	}
}
