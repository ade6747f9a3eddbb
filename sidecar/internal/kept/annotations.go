package kept

import (
	"slices"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

var autoscalerKeys = []string{names.ScaleDownDisabled, names.DoNotDisrupt}

// Protected reports whether both autoscalers leave a node alone, whoever told them to.
func Protected(node *model.Node) bool {
	return node.Retention[names.ScaleDownDisabled] == "true" && node.Retention[names.DoNotDisrupt] == "true"
}

// Marked reports whether a node has annotations that were set for driver.
func Marked(node *model.Node, driver string) bool {
	_, marked := node.Retention[names.RetainMark(driver)]
	return marked
}

// Protect returns the annotations to change so that autoscalers leave a node alone. One
// that a user has set stays theirs, whatever its value. One that another driver has set is shared.
func Protect(node *model.Node, driver string) client.Fields {
	changes := client.Fields{}
	var ours []string
	for _, key := range autoscalerKeys {
		_, set := node.Retention[key]
		if !set {
			changes[key] = "true"
		}
		if !set || len(marksListing(node, key)) > 0 {
			ours = append(ours, key)
		}
	}
	mark := names.RetainMark(driver)
	switch list := strings.Join(ours, ","); list {
	case node.Retention[mark]:
	case "":
		changes[mark] = nil
	default:
		changes[mark] = list
	}
	return changes
}

// Unprotect returns the annotations to remove: driver's mark, and those that are there for its sake alone.
func Unprotect(node *model.Node, driver string) client.Fields {
	if !Marked(node, driver) {
		return nil
	}
	mark := names.RetainMark(driver)
	changes := client.Fields{mark: nil}
	for _, key := range autoscalerKeys {
		if slices.Equal(marksListing(node, key), []string{mark}) {
			changes[key] = nil
		}
	}
	return changes
}

// marksListing returns the drivers' marks that answer for an autoscaler's annotation.
func marksListing(node *model.Node, key string) (marks []string) {
	if node.Retention[key] != "true" {
		return nil // A user has changed it.
	}
	for mark, list := range node.Retention {
		if strings.HasPrefix(mark, names.RetainMarkPrefix) && slices.Contains(strings.Split(list, ","), key) {
			marks = append(marks, mark)
		}
	}
	return marks
}
