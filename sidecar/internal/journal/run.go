package journal

import (
	"crypto/rand"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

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
			if err := j.put(e); err != nil {
				marked = false
			}
		}
	}
	run := model.JournalRun{ID: j.Found.Run.ID, Number: j.Found.Run.Number + 1}
	if run.ID == "" || j.behind(last) {
		run.ID = rand.Text()
	}
	if marked {
		if err := j.Store.Begin(run); err == nil {
			return run
		}
		if run.ID == j.Found.Run.ID {
			return j.Found.Run // The disk is full, but still in step.
		}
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
	found := j.Found.Run
	return last != nil && (last.Journal.ID != found.ID || last.Journal.Number > found.Number)
}

// Lost reports whether the store is empty, although the last sidecar on this Node had one.
func (j *Journal) Lost(last *model.Report) bool {
	return last != nil && last.Journal.OnDisk() && j.Found.Run.ID == ""
}

// Rewrite puts a run and the open records back into a store that was wiped.
func (j *Journal) Rewrite(run model.JournalRun) error {
	for _, name := range j.open.Keys() {
		if err := j.rewriteRecord(name); err != nil {
			return WriteError{err}
		}
	}
	return j.Store.Begin(run)
}

// rewriteRecord does not wait for the volume's lock: a call under way holds that, and is the one that most needs its record.
func (j *Journal) rewriteRecord(name string) error {
	j.storing.Lock()
	defer j.storing.Unlock()
	if e, open := j.open.Get(name); open {
		return j.Store.Put(e.Record)
	}
	return nil
}
