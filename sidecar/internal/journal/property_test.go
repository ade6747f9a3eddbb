package journal

import (
	"flag"
	"log"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// TestMain changes rapid's defaults. For a longer search, give -rapid.seed=0 -rapid.checks=1000000.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "10000", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			log.Fatal(err)
		}
	}
	os.Exit(m.Run())
}

func TestNoVolumeIsLeakedOrLost(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := newStory(t, setup{
			retain:    rapid.Bool().Draw(t, "retain"),
			clone:     rapid.Bool().Draw(t, "clone"),
			stableIDs: rapid.Bool().Draw(t, "stable IDs"),
			habit:     draw(t, "habit", strict, lax, sourceFirst, roomFirst),
		})
		s.tell(s.volumeEvent)
		s.calm()
	})
}

// A story is a world in which rapid decides what happens.
type story struct {
	*world
	t       *rapid.T
	mishaps []mishap
	// hazards are the rarer events that this story has.
	hazards []string
	happen  func()
}

func newStory(t *rapid.T, s setup) *story {
	// Few kinds of trouble in each story make a long chain of them likelier.
	return &story{
		t: t, world: newWorld(t, s),
		mishaps: rapid.SliceOfN(rapid.SampledFrom([]mishap{failBefore, failAfter, crashBefore, crashAfter, refuse, landLate, refuseAfter}), 1, 3).Draw(t, "mishaps"),
		hazards: draw(t, "hazards", nil, []string{"switch policy", "shrink replies"}, []string{"read-only or writable", "read-only or writable", "switch policy"},
			[]string{"back up", "restore", "wipe", "switch policy"}),
	}
}

func (s *story) tell(happen func()) {
	s.happen, s.luck = happen, s.drawLuck
	for range rapid.IntRange(1, 40).Draw(s.t, "length") {
		happen()
	}
}

func (s *story) drawNode() *fakeNode {
	return map[string]*fakeNode{"a": s.a, "b": s.b}[draw(s.t, "node", "a", "a", "b")]
}

// draw picks evenly, where rapid would favour the first. It still shrinks to the first.
func draw[T any](t *rapid.T, label string, among ...T) T {
	const spread = 0x9e3779b97f4a7c15
	picked := among[(rapid.Uint64().Draw(t, label)*spread>>32)%uint64(len(among))]
	t.Logf("%s: %v", label, picked)
	return picked
}

// drawLuck also lets the rest of the world move between any two steps of a call.
func (s *story) drawLuck(n *fakeNode, next step) mishap {
	for draw(s.t, "meanwhile", false, false, false, false, true) {
		s.happen()
	}
	return draw(s.t, n.name+": "+string(next), append(slices.Repeat([]mishap{none}, 4*len(s.mishaps)), s.mishaps...)...)
}

func (s *story) volumeEvent() {
	node := s.drawNode()
	calls := map[string]func() (Result, error){
		"provision": node.provision, "create": node.create, "publish": node.publish, "settle": node.reconcile, "abandon": node.abandon,
	}
	event := draw(s.t, "event", append([]string{"settle", "settle", "settle", "provision", "provision", "provision", "create", "publish", "abandon",
		"restart", "select", "select", "release", "bind", "land", "delete claim", "reclaim", "reclaim", "delete source", "fill or free disk", "fill or free pool"}, s.hazards...)...)
	switch call := calls[event]; {
	case call == nil:
		s.change(node, event)
	case !node.busy:
		result, err := call()
		s.t.Logf("%s: %s returned %v, %v", node.name, event, result, err)
	}
}

func (s *story) change(n *fakeNode, event string) {
	switch event {
	case "restart", "read-only or writable", "wipe", "restore":
		if !n.busy {
			n.restartAfter(event)
		}
	case "back up":
		n.backup = n.dir
	case "switch policy":
		s.switchPolicy()
	case "shrink replies":
		n.shrinks = !n.shrinks
	case "select":
		s.move(n.name)
	case "release":
		s.move("")
	case "bind":
		s.bind()
	case "land":
		s.landWrite()
	case "delete claim":
		s.claim = nil
	case "reclaim":
		s.reclaim()
	case "delete source":
		s.sourceGone = s.clone
	case "fill or free disk":
		n.diskFull = !n.diskFull
	case "fill or free pool":
		n.noRoom = !n.noRoom
	}
}

func (n *fakeNode) restartAfter(event string) {
	switch event {
	case "wipe":
		n.restartOn(dir{})
	case "restore":
		n.restartOn(n.backup)
	default:
		n.readOnly = n.readOnly != (event != "restart")
		n.restart()
	}
}
