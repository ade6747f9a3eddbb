package sidecar

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/eviction"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/idle"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/retain"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

func (t *term) idlePods() *idle.Pods {
	if !t.grant.Allows(rbac.HoldDrains) {
		return nil
	}
	c := t.config
	pod, _ := model.ParsePodSettings(c.BlockerPod) // It has been validated.
	settings := idle.Settings{Driver: t.driver, Namespace: c.leaseNamespace(), Image: c.BlockerImage, ServiceAccount: c.BlockerServiceAccount, Pod: pod}
	return idle.New(settings, t.clients.moves, t.clients.watch)
}

func (t *term) buildRetainer() runner {
	if !t.grant.Allows(rbac.LabelNodes) {
		return nil
	}
	return retain.New(retain.Options{
		View: t.view, Nodes: t.clients.coordinator.CoreV1().Nodes(), Snapshots: t.snapshots, Idle: t.idle,
		Events: t.recorder, Metrics: t.metrics, Grace: t.config.RescueGrace,
	}).Run
}

// buildJudge is for the standby too, as the API server may ask either.
func (t *term) buildJudge() runner {
	if t.judge == nil || t.idle == nil || !t.view.SeePods {
		return nil
	}
	judge := eviction.New(eviction.Options{View: t.view, Idle: t.idle, Nodes: t.clients.coordinator.CoreV1().Nodes(), Watch: t.clients.watch.CoreV1()})
	return func(ctx context.Context) {
		t.judge.Store(judge)
		defer t.judge.Store(nil)
		judge.Run(ctx)
	}
}

// webhook returns what serves the eviction webhook, and where each term puts its judge. Both are nil if it is off.
func (p *process) webhook(ctx context.Context) (runner, *atomic.Pointer[eviction.Judge], error) {
	if p.config.WebhookConfiguration == "" {
		return nil, nil, nil
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", p.config.WebhookAddress)
	if err != nil {
		return nil, nil, fmt.Errorf("--webhook-address: %w", err)
	}
	server := eviction.NewServer(p.config.WebhookConfiguration,
		p.clients.coordinator.AdmissionregistrationV1().ValidatingWebhookConfigurations(),
		p.clients.watch.AdmissionregistrationV1().ValidatingWebhookConfigurations())
	judge := &atomic.Pointer[eviction.Judge]{}
	return func(ctx context.Context) { server.Serve(ctx, listener, eviction.Handler(judge.Load)) }, judge, nil
}
