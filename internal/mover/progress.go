package mover

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"strconv"
	"strings"
	"time"
)

// Progress is how far a pass has come. A sender logs it as a line of JSON, about once a second.
type Progress struct {
	Bytes int64 `json:"bytes"`
	Total int64 `json:"total"`
	// Rate is the bytes a second since the pass began.
	Rate int64 `json:"rate"`
}

// LastProgress returns the last progress in a sender's log.
func LastProgress(log []byte) (last Progress) {
	for line := range bytes.Lines(log) {
		var p Progress
		if json.Unmarshal(line, &p) == nil {
			last = p
		}
	}
	return last
}

// report turns the output of rsync's --info=progress2 into lines of Progress, until it ends.
func report(log io.Writer, output io.Reader, total int64) {
	start, lines, encoder := time.Now(), bufio.NewReader(output), json.NewEncoder(log)
	progress, logged := Progress{Total: total}, time.Time{}
	for {
		line, err := lines.ReadString('\r')
		if fields := strings.Fields(line); len(fields) > 1 && strings.HasSuffix(fields[1], "%") {
			progress.Bytes, _ = strconv.ParseInt(fields[0], 10, 64) // It is only shown.
			progress.Total, progress.Rate = max(total, progress.Bytes), int64(float64(progress.Bytes)/time.Since(start).Seconds())
		}
		if err != nil || time.Since(logged) >= time.Second {
			_, logged = encoder.Encode(progress), time.Now()
		}
		if err != nil {
			return
		}
	}
}
