package deploy

import (
	"strings"
	"testing"

	"k8s.io/client-go/dynamic"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const moveValues = `
move: {enabled: true, image: ` + cluster.MoverImage + `}
storageClasses: [{name: $site, annotations: {csi-node-provisioner.io/move: allowed}}]
`

// TestMove moves a volume under the chart's accounts and policies.
func TestMove(t *testing.T) {
	t.Parallel()
	tool(t, "rsync")
	s := newSite(t, "move")
	s.install(moveValues)
	a, b := s.addNode("move-a"), s.addNode("move-b")
	s.startCoordinator()
	for _, n := range []*node{a, b} {
		s.startSidecar(n)
		kubelet, err := s.StartKubelet(t.Context(), cluster.KubeletOptions{Node: n.name, Volumes: func() ([]driver.Volume, error) { return n.driver.Volumes(), nil }})
		must(t, err)
		t.Cleanup(kubelet.Stop)
	}
	s.claim("data", on(a.name))
	pv := s.bound("data", a)
	s.patchClaim("data", `{"metadata": {"annotations": {"csi-node-provisioner.io/move-to": "move-b"}}}`)
	eventually(t, func() error { return expect(nil, a.volume(pv) == nil, "the source is still there") })
	s.remove("data", b)
}

func TestCoordinatorMayStartOnlyMovers(t *testing.T) {
	t.Parallel()
	s := newSite(t, "movers")
	s.install(moveValues)
	config, err := s.ServiceAccountConfig(t.Context(), s.name, s.name+"-coordinator", nil)
	must(t, err)
	const mover = `
apiVersion: v1
kind: Pod
metadata: {name: move-x-0, namespace: $site, labels: {status.csi-node-provisioner.io/moved-by: move-x}}
spec:
  serviceAccountName: $site-mover
  volumes: [{name: data, persistentVolumeClaim: {claimName: move-x-0-source}}]
  containers: [{name: mover, image: mover}]
`
	with := func(old, changed string) string { return strings.Replace(mover, old, changed, 1) }
	hostPath, _, _ := strings.Cut(volume("fresh", "$driver", "a", "a"), "  csi:")
	s.tryAll(dynamic.NewForConfigOrDie(config), []attempt{
		{"create", mover, "", allowed},
		{"create", with("image: mover", "image: shell"), "", "only mover pods"},
		{"create", with("image: mover", "image: mover, command: [sh]"), "", "only mover pods"},
		{"create", with("$site-mover", "$site-sidecar"), "", "only mover pods"},
		{"create", with("move-x-0-source", "move-y-0-source"), "", "its own move's"},
		{"create", with("persistentVolumeClaim: {claimName: move-x-0-source}", "hostPath: {path: /data}"), "", "its own move's"},
		{"create", with("image: mover", "image: mover, securityContext: {privileged: true}"), "", "no access to its node"},
		{"create", with("namespace: $site", "namespace: default"), "", "cannot create"},
		{"create", "{apiVersion: v1, kind: Secret, metadata: {name: move-x, namespace: $site}}", "", allowed},
		{"create", "{apiVersion: v1, kind: Secret, metadata: {name: other, namespace: $site}}", "", "only the keys of moves"},
		{"create", volume("fresh", "$driver", "a", "a"), "", allowed},
		{"create", hostPath + "  hostPath: {path: /data}", "", "only CSI PVs of its driver"},
	})
}
