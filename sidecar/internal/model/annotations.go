package model

import (
	"fmt"
	"slices"
	"strings"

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
	var unknown []string
	for key := range annotations {
		if len(key) > len(names.Domain) && strings.EqualFold(key[:len(names.Domain)+1], names.Domain+"/") && !slices.Contains(known, key) {
			unknown = append(unknown, key)
		}
	}
	slices.Sort(unknown)
	for _, key := range unknown[:min(len(unknown), maxUnknown)] {
		s.problems = append(s.problems, fmt.Sprintf("annotation %s is not known on this kind of object and has no effect", key))
	}
	return s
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
