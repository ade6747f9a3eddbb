//go:build nodes

package nodes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/tree"
)

func otherThan(node string) string { return nodeNames[1-slices.Index(nodeNames, node)] }

func (l *lab) moveCommand(ctx context.Context, claim, to string) *exec.Cmd {
	return exec.CommandContext(ctx, filepath.Join(os.Getenv(workEnv), "csi-node-provisioner"), "move", "pvc/"+claim, "--to", to, "--kubeconfig", l.Kubeconfig)
}

func (l *lab) move(t testing.TB, claim, to string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	_, err := output(l.moveCommand(ctx, claim, to))
	check(t, err)
}

// dataDir returns the directory in which a node's driver keeps a claim's data, as the node sees it.
func (l *lab) dataDir(t testing.TB, claim string) string {
	t.Helper()
	pvc, err := l.claims().Get(t.Context(), claim, metav1.GetOptions{})
	check(t, err)
	pv, err := l.Client.CoreV1().PersistentVolumes().Get(t.Context(), pvc.Spec.VolumeName, metav1.GetOptions{})
	check(t, err)
	return filepath.Join("/var/lib/testdriver/volumes", pv.Spec.CSI.VolumeHandle, "data")
}

func (l *lab) awaitGone(t testing.TB, node, dir string) {
	t.Helper()
	eventually(t, "the volume is gone from "+node, func() error {
		if _, err := os.Stat(l.machines[node].path(dir)); !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%s is there", dir)
		}
		return nil
	})
}

func writingPodIsMovedAndBack(t testing.TB, l *lab) {
	acked, home := l.startWriter(t)
	describe := func(node string) map[string]string {
		all, err := tree.Describe(l.machines[node].path(l.dataDir(t, writerClaim)))
		check(t, err)
		delete(all, "log")
		return all
	}
	check(t, tree.Plant(l.machines[home].path(l.dataDir(t, writerClaim))))
	planted := describe(home)

	changes, err := l.claims().Watch(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=" + writerClaim})
	check(t, err)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer changes.Stop()
	watching.Go(func() {
		for change := range changes.ResultChan() {
			if claim, isClaim := change.Object.(*corev1.PersistentVolumeClaim); isClaim && claim.Status.Phase != corev1.ClaimBound {
				t.Errorf("The claim was %s", claim.Status.Phase)
			}
		}
	})

	for _, to := range []string{otherThan(home), home} {
		left := l.dataDir(t, writerClaim)
		l.move(t, writerClaim, to)
		l.wantAllWrites(t, acked, to, "cat", "/data/log")
		if diff := cmp.Diff(planted, describe(to)); diff != "" {
			t.Errorf("On %s, the files differ (-planted +moved):\n%s", to, diff)
		}
		l.awaitGone(t, otherThan(to), left)
	}
}

// fencedVolumeIsNotMounted has a pod bypass the scheduler, on a node that has the volume mounted for another.
func fencedVolumeIsNotMounted(t testing.TB, l *lab) {
	claim := newClaim("fenced")
	claim.Spec.StorageClassName = new("movable")
	l.createClaim(t, claim)
	pod := func(name, spec string) {
		check(t, l.Apply(t.Context(), fmt.Sprintf(`
apiVersion: v1
kind: Pod
metadata:
  name: %s
  ownerReferences: [{apiVersion: example.com/v1, kind: App, name: app, uid: app, controller: true}]
spec:
  containers:
    - {name: main, image: "localhost/busybox:test", imagePullPolicy: Never, command: [sleep, "3600"], volumeMounts: [{name: data, mountPath: /data}]}
  volumes: [{name: data, persistentVolumeClaim: {claimName: fenced}}]
  %s
`, name, spec)))
	}
	run := func(args ...string) {
		_, err := l.kubectl(args...)
		check(t, err)
	}
	pod("slow", "terminationGracePeriodSeconds: 600")
	home := l.awaitRunning(t, "slow").Spec.NodeName
	run("annotate", "pvc/fenced", "csi-node-provisioner.io/move-to=*")
	run("wait", "pod/slow", "--for=jsonpath={.metadata.deletionTimestamp}", "--timeout", patience.String())

	// The move would evict the second pod at once, and the fence must hold without that.
	run("--namespace", releaseNamespace, "scale", "deployment/"+releaseName+"-coordinator", "--replicas=0")
	run("--namespace", releaseNamespace, "wait", "pods", "--selector=app.kubernetes.io/component=coordinator", "--for=delete", "--timeout", patience.String())
	pod("second", "nodeName: "+home)
	eventually(t, "kubelet refuses the volume", func() error {
		said, err := l.kubectl("get", "events", "--field-selector=involvedObject.name=second")
		if err == nil && !strings.Contains(said, "NodeAffinity check failed") {
			return errors.New(said)
		}
		return err
	})
	second, err := l.pods().Get(t.Context(), "second", metav1.GetOptions{})
	check(t, err)
	if second.Status.Phase == corev1.PodRunning {
		t.Error("The second pod runs")
	}
}

func blockVolumeIsMoved(t testing.TB, l *lab) {
	check(t, l.Apply(t.Context(), `
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: vm}
spec:
  selector: {matchLabels: {app: vm}}
  template:
    metadata: {labels: {app: vm}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - {name: main, image: "localhost/busybox:test", imagePullPolicy: Never, volumeDevices: [{name: disk, devicePath: /disk}]}
  volumeClaimTemplates:
    - metadata: {name: disk}
      spec: {storageClassName: movable, volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}
`))
	home := l.awaitRunning(t, "vm-0").Spec.NodeName
	inVM := func(script string) string {
		return l.exec(t, metav1.NamespaceDefault, "vm-0", "main", "sh", "-c", script)
	}
	for _, to := range []string{otherThan(home), home} {
		want, left := inVM("dd if=/dev/urandom of=/disk bs=1M seek=7 count=9 conv=fsync && sha256sum /disk"), l.dataDir(t, "disk-vm-0")
		l.move(t, "disk-vm-0", to)
		l.awaitRunningOn(t, "vm-0", to)
		if got := inVM("sha256sum /disk"); got != want {
			t.Errorf("On %s the disk is %s, want %s", to, got, want)
		}
		l.awaitGone(t, otherThan(to), left)
	}
}

func cloneIsMovedToItsPod(t testing.TB, l *lab) {
	golden, guest := newClaim("golden"), newClaim("guest")
	golden.Spec.StorageClassName, guest.Spec.StorageClassName = new("movable"), new("movable")
	guest.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "golden"}
	l.createClaim(t, golden)
	l.createPod(t, "golden", "golden", requiring("node1"))
	l.write(t, "golden", "the image")

	l.createClaim(t, guest)
	l.createPod(t, "guest", "guest", requiring("node2"))
	l.awaitRunningOn(t, "guest", "node2")
	l.wantData(t, "guest", "the image")
}
