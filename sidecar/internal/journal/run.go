package journal

import (
	"crypto/rand"
	"slices"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// Volatile starts the problem that a sidecar reports while its journal is in memory.
// It is all that the first release says of that.
const Volatile = "The journal is kept in memory"

// Begin compares the store with the node's last heartbeat, which may be nil, and
// returns the run to report from now on. Call it before any other work.
//
// A record proves that its volume never had a PV only if every sidecar since has kept
// it up to date. Those for which that is not certain are marked as stale.
func (j *Journal) Begin(last *model.Report) model.JournalRun {
	marked := true
	for _, e := range j.Unfinished() {
		if !e.Stale && j.mayHaveMissed(last, e) {
			e.Stale = true
			j.open.Set(e.Name(), e)
			marked = j.put(e) == nil && marked
		}
	}
	run := model.JournalRun{ID: j.Found.Run.ID, Number: j.Found.Run.Number + 1}
	if run.ID == "" || j.behind(last) {
		run.ID = rand.Text()
	}
	switch {
	case marked && j.Store.Begin(run) == nil:
		return run
	case marked && run.ID == j.Found.Run.ID:
		return j.Found.Run // The disk is full, but still in step.
	}
	return model.NoDisk // The next start must not trust the store either.
}

func (j *Journal) mayHaveMissed(last *model.Report, e Entry) bool {
	if last == nil {
		// Nobody can say: the Node is new, or the cluster is, or Leases are forbidden.
		return j.Found.Run.ID != "" && (e.Sent || !e.Deletable())
	}
	return j.behind(last)
}

// behind reports whether a sidecar has run since the store last saw one.
func (j *Journal) behind(last *model.Report) bool {
	switch found := j.Found.Run; {
	case last == nil:
		return false
	case last.Journal == nil:
		return slices.ContainsFunc(last.Problems, func(problem string) bool { return strings.HasPrefix(problem, Volatile) })
	default:
		return last.Journal.ID != found.ID || last.Journal.Number > found.Number
	}
}

// Lost reports whether the store is empty, although the last sidecar on this Node had one.
func (j *Journal) Lost(last *model.Report) bool {
	switch {
	case last == nil:
		return false
	case last.Journal == nil:
		return j.Found.New && !j.behind(last)
	default:
		return j.Found.Run.ID == "" && last.Journal.OnDisk()
	}
}

// Rewrite puts a run and the open records back into a store that was wiped.
func (j *Journal) Rewrite(run model.JournalRun) error {
	for _, name := range j.open.Keys() {
		// A call under way holds the volume's lock, and is the one that most needs its record.
		j.storing.Lock()
		e, open := j.open.Get(name)
		var err error
		if open {
			err = j.Store.Put(e.Record)
		}
		j.storing.Unlock()
		if err != nil {
			return WriteError{err}
		}
	}
	return j.Store.Begin(run)
}
