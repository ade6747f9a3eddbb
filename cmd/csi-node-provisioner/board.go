package main

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/admin"
)

// A board shows moves as they go on. On a terminal it redraws their lines, and elsewhere it logs them.
type board struct {
	// out takes text, and terminal the board's own escape sequences.
	out, terminal io.Writer
	// width is zero unless out is a terminal.
	width, height int
	drawn         int
	logged        map[string]loggedMove
}

type loggedMove struct {
	phase, line string
	at          time.Time
}

// logEvery is the most often that a move is logged within one phase.
const logEvery = 5 * time.Second

func newBoard(out io.Writer) *board {
	b := &board{out: out, logged: map[string]loggedMove{}}
	if text, isText := out.(textWriter); isText {
		b.terminal = text.raw
	}
	if file, isFile := b.terminal.(*os.File); isFile {
		b.width, b.height, _ = term.GetSize(int(file.Fd())) // Zero for what is no terminal.
	}
	return b
}

func (b *board) show(report moveReport) {
	if b.width <= 0 {
		b.log(report.Moves)
		return
	}
	lines := []string{fmt.Sprintf("%d of %d claims moved", report.count(admin.Move.Succeeded), len(report.Moves))}
	open := slices.DeleteFunc(slices.Clone(report.Moves), admin.Move.Ended)
	slices.SortStableFunc(open, func(a, b admin.Move) int { return cmp.Compare(b.TotalBytes, a.TotalBytes) })
	for _, move := range open[:min(len(open), max(b.height-2, 1))] {
		lines = append(lines, fmt.Sprintf("%.*s", b.width-1, escapeControls(move.String())))
	}
	b.say(strings.Join(lines, "\n"))
	b.drawn = len(lines)
}

func (b *board) log(moves []admin.Move) {
	for _, move := range moves {
		key := move.Namespace + "/" + move.Claim
		if move.Ended() || !b.logged[key].outdatedBy(move) {
			continue
		}
		b.logged[key] = loggedMove{phase: move.Phase, line: move.String(), at: time.Now()}
		b.say(move.String())
	}
}

func (last loggedMove) outdatedBy(move admin.Move) bool {
	if move.Phase != last.phase {
		return true
	}
	return move.String() != last.line && time.Since(last.at) > logEvery
}

// say prints text in place of what is drawn.
func (b *board) say(text string) {
	b.clear()
	_, _ = fmt.Fprintln(b.out, text) // Progress that cannot be shown stops nothing.
}

func (b *board) clear() {
	if b.drawn > 0 {
		_, _ = fmt.Fprintf(b.terminal, "\x1b[%dA\x1b[J", b.drawn)
	}
	b.drawn = 0
}
