package main

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// normalize returns a name as Kubernetes has it, which is in lower case and has no spaces.
func normalize(typed string) string { return strings.ToLower(strings.TrimSpace(typed)) }

// A target is an object that the command line names.
type target struct {
	kind kind
	name string
}

// splitTargets turns both of kubectl's forms, "KIND/NAME ..." and "KIND NAME ...", into the first.
func splitTargets(args []string) (targets []string) {
	if len(args) == 1 || strings.Contains(args[0], "/") {
		return args
	}
	for _, name := range args[1:] {
		targets = append(targets, args[0]+"/"+name)
	}
	return targets
}

// parseTarget reads "KIND/NAME".
func parseTarget(typed string) (target, error) {
	spelling, name, hasKind := strings.Cut(typed, "/")
	spelling, name = normalize(spelling), normalize(name)
	k, known := findKind(spelling)
	switch {
	case !known && !hasKind:
		return target{}, fmt.Errorf("%q has no kind; write it as KIND/NAME, such as pvc/%s", typed, spelling)
	case !known:
		return target{}, fmt.Errorf("%q is neither pod/NAME nor pvc/NAME, nor names a pv, statefulset, deployment, node or volumesnapshot in that way", typed)
	case name == "":
		return target{}, fmt.Errorf("%q has no name; write it as %s/NAME", typed, spelling)
	}
	if before, after, slashed := strings.Cut(name, "/"); slashed {
		if _, isKind := findKind(before); isKind || !k.namespaced() {
			return target{}, fmt.Errorf("%q has more than a kind and a name; write each object as KIND/NAME", typed)
		}
		return target{}, fmt.Errorf("%q has a namespace in it; write it as %s/%s -n %s", typed, spelling, after, before)
	}
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return target{}, fmt.Errorf("%q cannot be the name of a %s, which has only letters, digits, '-' and '.'", name, spelling)
	}
	return target{k, name}, nil
}

// parseNodeName reads "node/NAME", or a bare name.
func parseNodeName(typed string) (string, error) {
	spelling, name, hasKind := strings.Cut(typed, "/")
	if !hasKind {
		spelling, name = "node", typed
	}
	if k, _ := findKind(spelling); k != nodeKind {
		return "", fmt.Errorf("%q is not node/NAME", typed)
	}
	node, err := parseTarget(spelling + "/" + name)
	return node.name, err
}
