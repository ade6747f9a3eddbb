package topology

import (
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
)

// terms parses terms such as "zone=a|b rack=1".
func terms(specs ...string) (parsed []corev1.TopologySelectorTerm) {
	for _, spec := range specs {
		var term corev1.TopologySelectorTerm
		for expr := range strings.FieldsSeq(spec) {
			key, values, _ := strings.Cut(expr, "=")
			term.MatchLabelExpressions = append(term.MatchLabelExpressions, corev1.TopologySelectorLabelRequirement{Key: key, Values: strings.Split(values, "|")})
		}
		parsed = append(parsed, term)
	}
	return parsed
}

func spell(topologies []*csi.Topology) string {
	var words []string
	for _, t := range topologies {
		words = append(words, Segment(t.GetSegments()).String())
	}
	return strings.Join(words, " ")
}

func TestRequirement(t *testing.T) {
	own := Segment{"zone": "b", "node": "n1"}
	for name, c := range map[string]struct {
		allowed              []corev1.TopologySelectorTerm
		strict               bool
		requisite, preferred string
	}{
		"no terms":          {nil, false, "node=n1,zone=b", "node=n1,zone=b"},
		"strict":            {terms("zone=a|b"), true, "node=n1,zone=b", "node=n1,zone=b"},
		"sorted and turned": {terms("zone=c|b", "zone=a|b"), false, "zone=a zone=b zone=c", "zone=b zone=c zone=a"},
		"other labels":      {terms("ssd=true"), false, "node=n1,zone=b", "node=n1,zone=b"},
		"mixed":             {terms("ssd=true|yes zone=a|b"), false, "zone=a zone=b", "zone=b zone=a"},
	} {
		got := Requirement(own, c.allowed, c.strict)
		if r, p := spell(got.GetRequisite()), spell(got.GetPreferred()); r != c.requisite || p != c.preferred {
			t.Errorf("%s: requisite %q and preferred %q, want %q and %q", name, r, p, c.requisite, c.preferred)
		}
	}
}

func TestAllowsNeedsOneWholeTerm(t *testing.T) {
	labels := map[string]string{"zone": "a", "ssd": "true"}
	got := []bool{
		Allows(nil, labels), Allows(terms("zone=b", "zone=a ssd=true"), labels),
		Allows(terms("zone=a ssd=false"), labels), Allows(terms("gpu="), labels), Allows(terms(""), labels),
	}
	if want := []bool{true, true, false, false, false}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAffinityAdmitsAndExcludes(t *testing.T) {
	affinity := Affinity([]*csi.Topology{{Segments: Segment{"node": "a", "zone": "z"}}, {Segments: Segment{"node": "b"}}})
	for _, c := range []struct {
		segment            Segment
		admitted, excluded bool
	}{
		{Segment{"node": "a", "zone": "z"}, true, false},
		{Segment{"node": "b"}, true, false},
		{Segment{"node": "a"}, false, false},
		{Segment{"node": "c"}, false, true},
	} {
		if a, e := Matcher(affinity)("", c.segment), Excludes(affinity, c.segment); a != c.admitted || e != c.excluded {
			t.Errorf("%s: admitted %t and excluded %t", c.segment, a, e)
		}
	}
	if Affinity([]*csi.Topology{{}}) != nil {
		t.Error("an empty topology gave an affinity, which would match no node")
	}
}

func TestAffinityForAllAdmitsNodesToCome(t *testing.T) {
	affinity := AffinityForAll(Segment{"node": "a"}, terms("gpu=true ours=true"), func(key string) bool { return key == "ours" })
	got := []bool{Matcher(affinity)("", Segment{"node": "new", "gpu": "true"}), Matcher(affinity)("", Segment{"node": "a"}), Matcher(affinity)("", Segment{"gpu": "true"})}
	if want := []bool{true, false, false}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
