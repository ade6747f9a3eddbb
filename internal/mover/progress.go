package mover

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// Progress is how far a pass has come. Each end logs it as a line of JSON, about once a second.
type Progress struct {
	Bytes int64 `json:"bytes"`
	Total int64 `json:"total"`
	// Rate is the bytes a second since the pass began.
	Rate int64 `json:"rate"`
	// Work changes for as long as the mover does anything. rsync may compare for minutes, and send nothing.
	Work int64 `json:"work,omitempty"`
	// Excess is the size of the source's data, if that is more than the target has room for.
	Excess int64 `json:"excess,omitempty"`
}

// LastProgress returns the last progress in a mover's log.
func LastProgress(log []byte) (last Progress) {
	for line := range bytes.Lines(log) {
		var p Progress
		if json.Unmarshal(line, &p) == nil {
			last = p
		}
	}
	return last
}

// A meter logs a mover's progress.
type meter struct {
	bytes, total, excess atomic.Int64
	// visited counts the files that the mover itself has looked at.
	visited atomic.Int64
}

// start logs once a second, and a last time when stop is called.
func (m *meter) start(log io.Writer) (stop func()) {
	began, encoder := time.Now(), json.NewEncoder(log)
	write := func() {
		bytes := m.bytes.Load()
		_ = encoder.Encode(Progress{ // It is only shown.
			Bytes: bytes, Total: max(m.total.Load(), bytes), Rate: int64(float64(bytes) / time.Since(began).Seconds()),
			Work: m.visited.Load() + childrensIO("self"), Excess: m.excess.Load(),
		})
	}
	stopping := make(chan struct{})
	var logging sync.WaitGroup
	logging.Go(func() {
		for tick := time.Tick(time.Second); ; {
			select {
			case <-tick:
				write()
			case <-stopping:
				write()
				return
			}
		}
	})
	return func() {
		close(stopping)
		logging.Wait()
	}
}

// follow reads the output of rsync's --info=progress2 until it ends.
func (m *meter) follow(output io.Reader) {
	for lines := bufio.NewReader(output); ; {
		line, err := lines.ReadString('\r')
		if fields := strings.Fields(line); len(fields) > 1 && strings.HasSuffix(fields[1], "%") {
			bytes, _ := strconv.ParseInt(fields[0], 10, 64) // It is only shown.
			m.bytes.Store(bytes)
		}
		if err != nil {
			return
		}
	}
}

// childrensIO returns the bytes that a process's descendants have read and written. One that has just ended counts for nothing.
func childrensIO(pid string) (sum int64) {
	lists, _ := filepath.Glob("/proc/" + pid + "/task/*/children")
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(children)) {
			var read, written int64
			counters, _ := os.ReadFile("/proc/" + child + "/io")
			_, _ = fmt.Sscanf(string(counters), "rchar: %d\nwchar: %d", &read, &written)
			sum += read + written + childrensIO(child)
		}
	}
	return sum
}
