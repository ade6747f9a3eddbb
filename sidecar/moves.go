package sidecar

import (
	"cmp"
	"context"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/move"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/relocate"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/transfer"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// buildMover runs moves as far as the coordinator may. With moves off, it still ends those that are open, and answers the claims that ask.
func (t *term) buildMover() runner {
	return func(ctx context.Context) {
		mayEnd, maySee, err := t.moveRights(ctx)
		if err != nil {
			return // The term is over.
		}
		o := t.moveOptions()
		o.Moves = cache.New(t.clients.volumeMoveWatch(o.Namespace), cache.Selector{}, cache.Whole[v1alpha1.VolumeMove])
		var caches cache.Set
		if mayEnd && maySee {
			o.MoveAPI = t.clients.volumeMoves(o.Namespace)
			caches = append(caches, o.Moves)
		}
		asking := relocate.Options{
			View: t.view, Live: client.Live{API: t.clients.coordinator.CoreV1()}, Writer: t.writer, Events: t.recorder,
			MoveAPI: o.MoveAPI, Moves: o.Moves, Off: o.Off,
		}
		following := relocate.FollowerOptions{Options: asking, Idle: t.idle, Grace: o.Grace}
		parts := []runner{relocate.New(asking).Run}
		if mayEnd {
			moves := move.New(o)
			following.Planner = moves.Planner()
			parts = append(parts, moves.Run)
		}
		follow(ctx, caches, append(parts, relocate.NewFollower(following).Run)...)
	}
}

// moveRights asks here, and not at every sidecar's start, as most of them never coordinate.
func (t *term) moveRights(ctx context.Context) (mayEnd, maySee bool, err error) {
	if t.view.Moves {
		return true, true, nil
	}
	var grant rbac.Grant
	err = loop.Persist(ctx, "Cannot review the permissions for moves", func() (err error) {
		grant, err = t.clients.reviewer(t.config, nil).Review(ctx, rbac.EndMoves, rbac.SeeMoves)
		return err
	})
	return grant.Allows(rbac.EndMoves), grant.Allows(rbac.SeeMoves), err
}

func (t *term) moveOptions() move.Options {
	c := t.config
	bandwidth, _ := c.moverBandwidth()           // It has been validated,
	pod, _ := model.ParsePodSettings(c.MoverPod) // and so has this.
	o := move.Options{
		View: t.view, API: t.clients.moves, Watch: t.clients.watch, Sources: t.sources, Events: t.recorder, Metrics: t.metrics,
		Namespace: c.leaseNamespace(), Grace: c.RescueGrace, PerNode: c.MovesPerNode,
		Movers: transfer.Settings{Image: c.MoverImage, ServiceAccount: c.MoverServiceAccount, Bandwidth: bandwidth, Pod: pod},
	}
	if !t.view.Moves {
		o.Off = cmp.Or(strings.TrimPrefix(t.grant.Lack(rbac.Move), "off: moving volumes; "), "the coordinator has no --mover-image")
	}
	return o
}
