package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/admin"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

const (
	controls = "\x1b\a\r\b\x7f\u009b\u202e"
	forged   = "red" + controls + "\nforged line"
)

func printed(t *testing.T, format output, report moveReport) string {
	var out strings.Builder
	cmd := &cobra.Command{}
	cmd.SetOut(textWriter{&out})
	if err := format.print(cmd, report); err != nil {
		t.Fatal(err)
	}
	if strings.ContainsAny(out.String(), controls) {
		t.Errorf("control characters are printed in %q", out.String())
	}
	return out.String()
}

func TestForgedTextStaysOnItsLine(t *testing.T) {
	move := inspect.Move{From: forged, Phase: forged, Message: forged}
	for _, text := range []string{
		printed(t, "text", moveReport{[]admin.Move{{Move: move}}}),
		inspect.Explanation{Cause: forged, Advice: forged, Nodes: []inspect.NodeVerdict{{Detail: forged}}}.String(),
		inspect.DriverStatus{Problems: []string{forged}, Moves: []inspect.Move{move}}.String(),
		admin.Adoption{Steps: []admin.AdoptionStep{{Volume: forged}}}.String(),
	} {
		if !strings.Contains(text, " forged line") || strings.Contains(text, "\nforged") {
			t.Errorf("it prints %q", text)
		}
	}
}

func TestEscapedJSONKeepsItsValues(t *testing.T) {
	var got moveReport
	text := printed(t, "json", moveReport{[]admin.Move{{Move: inspect.Move{Message: forged}}}})
	if err := json.Unmarshal([]byte(text), &got); err != nil || got.Moves[0].Message != forged {
		t.Errorf("%s is read as %v, %v", text, got, err)
	}
}

func TestErrorsAreEscaped(t *testing.T) {
	if _, output := typed(t, "status|--kubeconfig|/absent\x1b[2J\x9b"); !strings.Contains(output, `/absent\u001b[2J`+"\ufffd") {
		t.Errorf("it prints %q", output)
	}
}

func TestBoardSendsOnlyItsOwnEscapes(t *testing.T) {
	var out strings.Builder
	b := newBoard(textWriter{&out})
	b.width, b.height = 200, 24
	b.show(moveReport{[]admin.Move{{Move: inspect.Move{Phase: "Copying", Message: forged}}}})
	b.clear()
	text, cleared := strings.CutSuffix(out.String(), "\x1b[2A\x1b[J")
	if !cleared || strings.ContainsAny(text, controls) || strings.Count(text, "\n") != 2 {
		t.Errorf("it prints %q", out.String())
	}
}
