package main

import (
	"context"
	"fmt"
	"log"
	"path/filepath"

	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// register stands in for node-driver-registrar until ctx ends. Kubelet lists
// the driver when the socket appears in dir, and unlists it when it goes.
func register(ctx context.Context, dir, name, endpoint string) error {
	listener, err := driver.Listen(filepath.Join(dir, name+"-reg.sock"))
	if err != nil {
		return fmt.Errorf("register with kubelet: %w", err)
	}
	server := grpc.NewServer()
	registration.RegisterRegistrationServer(server, &registrar{name: name, endpoint: endpoint})

	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return fmt.Errorf("serve kubelet: %w", err)
	case <-ctx.Done():
		server.Stop()
		<-failed // Serve has closed the listener, which removes the socket.
		return nil
	}
}

type registrar struct {
	registration.UnimplementedRegistrationServer
	name, endpoint string
}

func (r *registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{
		Type:              registration.CSIPlugin,
		Name:              r.name,
		Endpoint:          r.endpoint,
		SupportedVersions: []string{"1.0.0"},
	}, nil
}

func (r *registrar) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	if status.GetPluginRegistered() {
		log.Print("Registered with kubelet")
	} else {
		log.Printf("Kubelet refused the registration: %s", status.GetError())
	}
	return &registration.RegistrationStatusResponse{}, nil
}
