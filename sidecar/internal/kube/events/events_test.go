package events

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/tools/record"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func newFake() (*Recorder, chan string) {
	sink := record.NewFakeRecorder(10)
	return &Recorder{recorder: sink, said: utilcache.NewExpiring()}, sink.Events
}

func TestLastingConditionIsRepeatedOnlyAfterAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, sent := newFake()
		for i, step := range []struct {
			after         time.Duration
			node, message string
			muted         bool
			total         int
		}{
			{0, "a", "full", true, 0},
			{0, "a", "full", false, 1},
			{quietTime - time.Second, "a", "full", false, 1},
			{0, "b", "full", false, 2},
			{0, "a", "slow", false, 3},
			{2 * time.Second, "a", "full", false, 4},
		} {
			time.Sleep(step.after)
			r.Muted = func() bool { return step.muted }
			r.WarnOnce(Node(step.node), names.NodeFailing, "%s", step.message)
			if len(sent) != step.total {
				t.Fatalf("%d events after step %d", len(sent), i)
			}
		}
	})
}

func TestLongMessageIsCutBetweenCharacters(t *testing.T) {
	r, sent := newFake()
	r.Warn(Node("a"), names.NodeFailing, "%s", strings.Repeat("€", 2*maxMessage))
	if got := <-sent; got != "Warning NodeFailing "+strings.Repeat("€", maxMessage) {
		t.Errorf("the event has %d bytes", len(got))
	}
}
