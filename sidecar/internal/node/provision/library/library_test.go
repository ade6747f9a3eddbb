package library

import (
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v10/controller"
)

// Under -race, this fails if the library's constructor writes to the global scheme.
func TestBuildingTheLibraryLeavesTheSchemeAlone(t *testing.T) {
	client := kubernetes.NewForConfigOrDie(&rest.Config{Host: "127.0.0.1:1"}) // It is never called.
	var building sync.WaitGroup
	building.Go(func() {
		defer protectScheme()()
		controller.NewProvisionController(klog.Background(), client, "driver", adapter{})
	})
	if _, _, err := scheme.Scheme.ObjectKinds(&corev1.Event{}); err != nil {
		t.Error(err)
	}
	building.Wait()
}
