package model

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// maxUnknown is how many unknown annotations of one object get a warning.
const maxUnknown = 4

// settings reads our annotations as people type them, in any case and with
// stray spaces, and collects what it cannot make sense of.
type settings struct {
	annotations map[string]string
	problems    []string
}

func readSettings(annotations map[string]string, known ...string) settings {
	s := settings{annotations: annotations}
	for _, key := range strayKeys(annotations, known...) {
		problem := fmt.Sprintf("annotation %s is not known on this kind of object and has no effect", key)
		if i := slices.IndexFunc(known, func(meant string) bool { return lettersOf(meant) == lettersOf(key) }); i >= 0 {
			problem += "; write " + known[i]
		}
		s.problems = append(s.problems, problem)
	}
	return s
}

// strayKeys returns the first few keys that are meant for us, but not known.
func strayKeys(values map[string]string, known ...string) (stray []string) {
	for key := range values {
		prefix, _, prefixed := strings.Cut(key, "/")
		ours := strings.EqualFold(prefix, names.Domain) || strings.EqualFold(prefix, strings.TrimSuffix(names.Domain, ".io"))
		if prefixed && ours && !slices.Contains(known, key) {
			stray = append(stray, key)
		}
	}
	slices.Sort(stray)
	return stray[:min(len(stray), maxUnknown)]
}

// lettersOf returns the name in a key, without its case and punctuation.
func lettersOf(key string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) {
			return unicode.ToLower(r)
		}
		return -1
	}, path.Base(key))
}

// checkLabels notes the labels that are meant for us, as when kubectl label is typed for kubectl annotate.
func (s *settings) checkLabels(labels map[string]string, known ...string) {
	for _, key := range strayKeys(labels, known...) {
		if len(s.problems) < maxUnknown {
			s.problems = append(s.problems, fmt.Sprintf("label %s has no effect, as only annotations are read", key))
		}
	}
}

func (s *settings) text(key string) string {
	raw, set := s.annotations[key]
	value := strings.ToLower(strings.TrimSpace(raw))
	if set && value == "" {
		s.problems = append(s.problems, fmt.Sprintf("annotation %s is empty and has no effect", key))
	}
	return value
}

// choice reports whether key is set to on, and whether its value makes sense.
func (s *settings) choice(key, on, off string) (chosen, valid bool) {
	raw, set := s.annotations[key]
	value := strings.ToLower(strings.TrimSpace(raw))
	if set && value != on && value != off {
		s.problems = append(s.problems, fmt.Sprintf("annotation %s is %.64q, but must be %q or %q", key, raw, on, off))
		return false, false
	}
	return value == on, true
}

// duration returns zero if key is not set, or makes no sense.
func (s *settings) duration(key string) time.Duration {
	raw, set := s.annotations[key]
	value, err := time.ParseDuration(strings.ToLower(strings.Join(strings.Fields(raw), "")))
	if set && (err != nil || value <= 0) {
		s.problems = append(s.problems, fmt.Sprintf("annotation %s is %.64q, but must be a duration above zero, such as 30s or 2m", key, raw))
		return 0
	}
	return value
}
