package names

import (
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation"
)

func TestNamesOfAnyLengthGiveValidDistinctMarks(t *testing.T) {
	seen := map[string]bool{}
	for length := 1; length <= 253; length++ {
		node := strings.Repeat("ab.c-", 51)[:length-1] + "z"
		if len(validation.IsDNS1123Subdomain(node)) > 0 {
			t.Fatalf("%q is no node name", node)
		}
		for mark, faults := range map[string]func(string) []string{
			Route(node):                              validation.IsValidLabelValue,
			ManagedBy(node):                          validation.IsValidLabelValue,
			ClassLabel(node):                         validation.IsQualifiedName,
			HeartbeatLease("Disk.example.com", node): validation.IsDNS1123Subdomain,
		} {
			if found := faults(mark); len(found) > 0 || seen[mark] {
				t.Errorf("%q: seen before: %t; faults: %v", mark, seen[mark], found)
			}
			seen[mark] = true
		}
	}
}

// These values are stored in clusters.
func TestShortenedNamesNeverChange(t *testing.T) {
	n := func(length int) string { return strings.Repeat("n", length) }
	for got, want := range map[string]string{
		Route(n(63)):     n(63),
		Route(n(64)):     n(46) + "_ce068a195ab380a8",
		ManagedBy(n(42)): "external-provisioner-" + n(42),
		ManagedBy(n(43)): "external-p-53f40b57-" + n(43),
		ManagedBy(n(52)): "e-53f40b57-" + n(52),
		ManagedBy(n(53)): "external-provisioner-698d23b8",
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
