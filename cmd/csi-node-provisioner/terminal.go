package main

import (
	"fmt"
	"io"
	"strings"
	"unicode"
)

// A textWriter keeps what it is given from acting on a terminal. All that the commands
// print goes through one, as their reports and errors repeat what tenants and nodes wrote.
type textWriter struct{ raw io.Writer }

func (w textWriter) Write(text []byte) (int, error) {
	if _, err := io.WriteString(w.raw, escapeControls(string(text))); err != nil {
		return 0, err
	}
	return len(text), nil
}

// escapeControls spells control characters as JSON does, so that JSON keeps its meaning.
// Bytes that are not UTF-8 become the replacement character.
func escapeControls(text string) string {
	var escaped strings.Builder
	for _, r := range text {
		if r != '\n' && r != '\t' && unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp) {
			fmt.Fprintf(&escaped, `\u%04x`, r)
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}
