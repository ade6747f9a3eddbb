package client

import (
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// edits maps keys to their new values, or to nil to remove them.
type edits map[string]*string

func (e edits) applyTo(values map[string]string) map[string]string {
	if values == nil {
		values = map[string]string{}
	}
	for key, value := range e {
		if value == nil {
			delete(values, key)
		} else {
			values[key] = *value
		}
	}
	return values
}

func orRemove(value string) *string {
	if value == "" {
		return nil
	}
	return &value
}

type change struct {
	ResourceVersion string `json:"resourceVersion"`
	Labels          edits  `json:"labels,omitempty"`
	Annotations     edits  `json:"annotations,omitempty"`
}

func routing(route, gang string) change {
	return change{
		Labels:      edits{names.RouteLabel: orRemove(route)},
		Annotations: edits{names.Gang: orRemove(gang)},
	}
}

func rescheduling() change {
	c := routing("", "")
	c.Annotations[names.SelectedNode] = nil
	return c
}

func (c change) patch() []byte { return Patch(Fields{"metadata": c}) }

// content identifies the change, whichever version it is made to.
func (c change) content() string {
	c.ResourceVersion = ""
	return string(c.patch())
}

// kind identifies the keys that the change sets, whatever their values.
func (c change) kind() string {
	var set []string
	for _, e := range []edits{c.Labels, c.Annotations} {
		for key, value := range e {
			if value != nil {
				set = append(set, key)
			}
		}
	}
	slices.Sort(set)
	return strings.Join(set, " ")
}

// shownBy reports whether an object has the change.
func (c change) shownBy(object metav1.Object) bool {
	shown := func(e edits, values map[string]string) bool { return maps.Equal(values, e.applyTo(maps.Clone(values))) }
	return shown(c.Labels, object.GetLabels()) && shown(c.Annotations, object.GetAnnotations())
}
