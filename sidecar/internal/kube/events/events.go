// Package events records Kubernetes events, which are this project's user
// interface: each names a cause and what happens next.
package events

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// quietTime is how long a lasting condition goes unrepeated. Events expire
// after an hour, so it must come back before then.
const quietTime = 30 * time.Minute

// maxMessage bounds what users and drivers can have us repeat, in characters.
const maxMessage = 2048

// A Subject is the object that an event is about.
type Subject = *corev1.ObjectReference

// Node returns the subject for a Node. Kubelet gives the name as the UID, and
// kubectl describe looks for that.
func Node(name string) Subject {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: name, UID: types.UID(name)}
}

// A Recorder logs events and sends them in the background.
type Recorder struct {
	// Muted, if it is set, reports whether another process speaks of lasting conditions.
	Muted func() bool

	broadcaster record.EventBroadcaster
	recorder    record.EventRecorder
	logger      klog.Logger
	said        *utilcache.Expiring
}

// NewRecorder returns a recorder that speaks as component on host until Close.
func NewRecorder(ctx context.Context, api typedcorev1.EventsGetter, component, host string) *Recorder {
	broadcaster := record.NewBroadcaster(record.WithSleepDuration(2 * time.Second))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: api.Events(metav1.NamespaceAll)})
	return &Recorder{
		broadcaster: broadcaster,
		recorder:    broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: component, Host: host}),
		logger:      klog.FromContext(ctx),
		said:        utilcache.NewExpiring(),
	}
}

// Close stops sending.
func (r *Recorder) Close() { r.broadcaster.Shutdown() }

// Normal records something that happened as it should.
func (r *Recorder) Normal(about Subject, reason names.Reason, format string, args ...any) {
	r.record(about, corev1.EventTypeNormal, reason, fmt.Sprintf(format, args...))
}

// Warn records something that happened and should not have.
func (r *Recorder) Warn(about Subject, reason names.Reason, format string, args ...any) {
	r.record(about, corev1.EventTypeWarning, reason, fmt.Sprintf(format, args...))
}

// WarnOnce records a lasting condition. The same message is not repeated for a while.
func (r *Recorder) WarnOnce(about Subject, reason names.Reason, format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	if r.First(about, message) {
		r.record(about, corev1.EventTypeWarning, reason, message)
	}
}

// First reports whether topic is news about the subject, and notes that it is
// no longer. It serves conditions whose wording varies from one look to the next.
func (r *Recorder) First(about Subject, topic string) bool {
	key := struct {
		uid   types.UID
		topic string
	}{about.UID, topic}
	if _, said := r.said.Get(key); said || (r.Muted != nil && r.Muted()) {
		return false
	}
	r.said.Set(key, nil, quietTime)
	return true
}

func (r *Recorder) record(about Subject, kind string, reason names.Reason, message string) {
	message = fmt.Sprintf("%.*s", maxMessage, message)
	r.logger.Info(message, "reason", reason, "kind", about.Kind, "object", klog.KRef(about.Namespace, about.Name))
	r.recorder.Event(about, kind, string(reason), message)
}
