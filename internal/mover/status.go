package mover

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

// A State is how far a mover has come.
type State string

// The states of a mover.
const (
	// Working movers are behind the source.
	Working State = "working"
	// Ready movers could start the last pass. A sender has then caught up as far as live passes can.
	Ready State = "ready"
	// Done movers have agreed that the volumes are equal, and the target is flushed.
	Done   State = "done"
	Failed State = "failed"
)

// A Status is what a mover logs as a line of JSON, every second and when its state changes.
type Status struct {
	State State `json:"state"`
	// Pass counts the passes that have begun. Bytes of Total have been dealt with in the latest, at Rate bytes a second.
	Pass  int   `json:"pass,omitempty"`
	Bytes int64 `json:"bytes,omitempty"`
	Total int64 `json:"total,omitempty"`
	Rate  int64 `json:"rate,omitempty"`
	// Read and Sent are the bytes of contents in the latest pass.
	Read int64 `json:"read,omitempty"`
	Sent int64 `json:"sent,omitempty"`
	// Work grows for as long as the mover does anything.
	Work int64 `json:"work,omitempty"`
	// Estimate is how long the last pass should take, or zero until that has been measured.
	Estimate time.Duration `json:"estimate,omitempty"`

	// Failure says why the mover has failed. Cut says that it only lost the other end, which may know more.
	Failure string `json:"failure,omitempty"`
	Cut     bool   `json:"cut,omitempty"`
	// Excess is the size of the source's data, if that is more than the target has room for.
	Excess int64 `json:"excess,omitempty"`
}

// LastStatus returns the last status in a mover's log. Its state is empty if there is none.
func LastStatus(log []byte) (last Status) {
	for line := range bytes.Lines(log) {
		var s Status
		if json.Unmarshal(line, &s) == nil {
			last = s
		}
	}
	return last
}

// A meter keeps a mover's status, and logs it.
type meter struct {
	bytes, read, sent, work atomic.Int64

	mu     sync.Mutex
	status Status
	// began and ended are those of the latest pass.
	began, ended time.Time
	log          *json.Encoder
}

func newMeter(log io.Writer) *meter {
	return &meter{status: Status{State: Working}, log: json.NewEncoder(log)}
}

// during logs while do runs, and then how it has ended.
func (m *meter) during(do func() error) error {
	ended := make(chan error)
	go func() { ended <- do() }()
	for tick := time.Tick(time.Second); ; {
		m.update(func(*Status) {})
		select {
		case <-tick:
		case err := <-ended:
			m.update(func(s *Status) { s.end(err) })
			return err
		}
	}
}

func (s *Status) end(err error) {
	if err == nil {
		s.State = Done
		return
	}
	s.State = Failed
	s.Failure = err.Error()
	s.Cut = errors.Is(err, errCut)
}

func (m *meter) enter(state State) { m.update(func(s *Status) { s.State = state }) }

// update changes the status, and logs it.
func (m *meter) update(change func(*Status)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.status)
	s := m.status
	s.Bytes, s.Read, s.Sent, s.Work = m.bytes.Load(), m.read.Load(), m.sent.Load(), m.work.Load()
	took := time.Since(m.began)
	if m.ended.After(m.began) {
		took = m.ended.Sub(m.began)
	}
	s.Rate = int64(float64(s.Bytes) / took.Seconds())
	_ = m.log.Encode(s) // A mover whose log is lost is given up by the coordinator.
}

func (m *meter) beginPass() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.bytes.Store(0)
	m.read.Store(0)
	m.sent.Store(0)
	m.status.Pass++
	m.status.Total = 0
	m.began = time.Now()
}

func (m *meter) endPass() { m.update(func(*Status) { m.ended = time.Now() }) }
