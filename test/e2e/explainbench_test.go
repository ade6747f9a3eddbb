package e2e

import (
	"flag"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var manyVolumes = flag.Int("volumes", 100_000, "how many PVs BenchmarkCommands ends with")

// BenchmarkCommands times explain and status among many PVs, and among a tenth as many. The node that is explained has one in 400.
func BenchmarkCommands(b *testing.B) {
	w := worldFor(b)
	w.class()
	a, others := w.node("a", "10Gi"), w.bareNode("others", "10Gi")
	w.bind("data", a)
	w.pod("db", "data")
	w.awaitPodOn("db", a)
	a.sidecar.Kill() // As the coordinator, it would compete with the commands for CPU.
	made := 0
	for _, volumes := range []int{*manyVolumes / 10, *manyVolumes} {
		w.inParallel(volumes-made, func(i int) {
			home := others
			if i%400 == 0 {
				home = a
			}
			w.addRetainedPV(fmt.Sprint("pv-", made+i), home)
		})
		made = volumes
		for _, args := range [][]string{{"explain", "pod/db"}, {"explain", "pvc/data"}, {"explain", "node/" + a.name}, {"status", "--driver=" + w.driver}} {
			b.Run(fmt.Sprint(volumes, "/", args), func(b *testing.B) {
				for b.Loop() {
					must(w.command(args...))(w)
				}
			})
		}
	}
}

func (w *world) addRetainedPV(name string, n *node) {
	must(w.api.CoreV1().PersistentVolumes().Create(w.ctx, &pv{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{routeLabel: n.name}},
		Spec: corev1.PersistentVolumeSpec{
			StorageClassName: w.name, Capacity: sized("1Gi"), AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, NodeAffinity: affinityTo(n),
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: w.driver, VolumeHandle: name}},
		},
	}, metav1.CreateOptions{}))(w)
}
