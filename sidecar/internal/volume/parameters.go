package volume

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// prefix marks the class parameters that are meant for us and not for the driver.
const prefix = "csi.storage.k8s.io/"

const fsTypeKey = prefix + "fstype"

// driverParameters returns the class's parameters without ours.
func driverParameters(class map[string]string) (map[string]string, error) {
	parameters := make(map[string]string, len(class))
	for _, key := range slices.Sorted(maps.Keys(class)) {
		switch {
		case !strings.HasPrefix(key, prefix):
			parameters[key] = class[key]
		case !knownParameter(key):
			return nil, fmt.Errorf("the class has the unknown parameter %s; the prefix %s is reserved", key, prefix)
		}
	}
	return parameters, nil
}

func knownParameter(key string) bool {
	within := func(p keyPair) bool { return key == p.name || key == p.namespace }
	return key == fsTypeKey || within(fallbackKeys) ||
		slices.ContainsFunc(secretKinds, func(k secretKind) bool { return within(k.keys()) })
}

// fsType returns the file system that the class asks for, or "".
func fsType(class map[string]string) (string, error) {
	var found []string
	for key, value := range class {
		if key == fsTypeKey || strings.EqualFold(key, "fstype") {
			found = append(found, value)
		}
	}
	if len(found) > 1 {
		return "", errors.New("the class gives the file system type more than once; keep only " + fsTypeKey)
	}
	return strings.Join(found, ""), nil
}
