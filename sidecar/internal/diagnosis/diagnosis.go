// Package diagnosis says why a claim, pod, volume, snapshot or node is not well, and who must act.
//
// It does no I/O. The commands gather what they may read, and the coordinator has its view. So explain, status,
// their exit codes, the coordinator's warnings and the alerts' metrics all come from one account.
package diagnosis

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// DefaultGrace stands in for --rescue-grace where no report tells.
const DefaultGrace = 30 * time.Second

// How long things may take, in multiples of the grace. Beyond that they are stuck, even if no cause is known.
const (
	// downGraces is for whatever keeps a pod down.
	downGraces = 2
	// slowGraces is for a driver's work on a volume that exists, and for a move to make progress.
	slowGraces = 10
)

// A Finding is the answer for one object.
type Finding struct {
	Reason Reason
	// Cause and Advice are sentences.
	Cause, Advice string
	// Down says that storage keeps the pod from running.
	Down bool
	// Nodes has every node's verdict, where a choice of node bears on it.
	Nodes []placement.Status
}

// Stuck reports whether the object will not be served unless someone acts, or has taken too long.
func (f Finding) Stuck() bool { return f.Reason.gravity() != fine }

func fineAs(reason Reason, format string, args ...any) Finding {
	return Finding{Reason: reason, Cause: fmt.Sprintf(format, args...)}
}

func stuck(reason Reason, advice, format string, args ...any) Finding {
	return Finding{Reason: reason, Advice: advice, Cause: fmt.Sprintf(format, args...)}
}

// A Cluster is what is known of one driver at one moment.
type Cluster struct {
	*state.View
	// Grace is the driver's --rescue-grace.
	Grace time.Duration
	// Led says that a coordinator lives, and Leaderless that the sidecars need one and have neither that nor a standby.
	Led, Leaderless bool
	// Running holds the running pods that have been read. It may be empty.
	Running *state.RunningPods
}

// patience is a multiple of the grace. c may be nil.
func (c *Cluster) patience(graces int) time.Duration {
	if c == nil {
		return time.Duration(graces) * DefaultGrace
	}
	return time.Duration(graces) * c.Grace
}

// StartCoordinator is the advice for a driver that has none.
const StartCoordinator = "Start `csi-node-provisioner coordinator`, or give the sidecars --coordinator=true, and check their logs for missing permissions."

// A Warning is an event.
type Warning struct {
	Reason             names.Reason
	Message, Component string
	Time               time.Time
}

// Warnings are those about one object.
type Warnings []Warning

// WarningsOn picks an object's from a list of Warning events.
func WarningsOn(object types.UID, events []corev1.Event) (warnings Warnings) {
	for _, e := range events {
		if e.InvolvedObject.UID == object {
			warnings = append(warnings, Warning{Reason: names.Reason(e.Reason), Message: e.Message, Component: e.Source.Component, Time: e.LastTimestamp.Time})
		}
	}
	return warnings
}

// last returns the latest with one of the reasons, or nil.
func (ws Warnings) last(reasons ...names.Reason) (last *Warning) {
	for i, w := range ws {
		if slices.Contains(reasons, w.Reason) && (last == nil || !w.Time.Before(last.Time)) {
			last = &ws[i]
		}
	}
	return last
}

func since(now time.Time, unix int64) time.Duration {
	return now.Sub(time.Unix(unix, 0)).Round(time.Second)
}

// Summarize takes the reason of the first finding that is stuck, or else of the first that waits.
func Summarize(findings []Finding, noun string) Finding {
	all := model.Count(len(findings), noun)
	held := slices.DeleteFunc(slices.Clone(findings), func(f Finding) bool { return !f.Stuck() })
	if len(held) > 0 {
		return stuck(held[0].Reason, "", "Storage holds up %d of its %s.", len(held), all)
	}
	waiting := slices.DeleteFunc(slices.Clone(findings), func(f Finding) bool { return f.Reason == Bound })
	if i := slices.IndexFunc(waiting, func(f Finding) bool { return f.Down }); i >= 0 {
		return fineAs(waiting[i].Reason, "Some of its %s are down for storage, and should be up soon.", all)
	}
	if len(waiting) > 0 {
		return fineAs(waiting[0].Reason, "Of its %s, none is held up by storage.", all)
	}
	return fineAs(Bound, "Of its %s, none is held up by storage.", all)
}
