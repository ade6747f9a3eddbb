package main

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

func TestRegistrationLastsUntilShutdown(t *testing.T) {
	dir := t.TempDir()
	ctx, shutDown := context.WithCancel(t.Context())
	defer shutDown()
	done := make(chan error, 1)
	go func() { done <- register(ctx, dir, "d", "/plugins/d/csi.sock") }()

	conn, err := grpc.NewClient("unix://"+filepath.Join(dir, "d-reg.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	info, err := registration.NewRegistrationClient(conn).GetInfo(ctx, &registration.InfoRequest{}, grpc.WaitForReady(true))
	if err != nil || info.GetName() != "d" || info.GetEndpoint() != "/plugins/d/csi.sock" {
		t.Errorf("kubelet is told %v, %v", info, err)
	}

	shutDown()
	if err := <-done; err != nil {
		t.Error(err)
	}
	if left, _ := os.ReadDir(dir); len(left) != 0 {
		t.Errorf("left behind: %v", left)
	}
}
