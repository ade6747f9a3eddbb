package journal

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// Each heartbeat lists the deletions that its node has witnessed, so they are few and do not stay.
const (
	deletionsFile = "deleted-copies"
	maxDeletions  = 64
	deletionsLast = 30 * 24 * time.Hour
)

type deletion struct {
	Claim types.UID `json:"claim"`
	At    time.Time `json:"at"`
}

func (inv *Inventory) readDeletions() {
	if inv.dir == "" {
		return
	}
	if data, err := os.ReadFile(filepath.Join(inv.dir, deletionsFile)); err == nil {
		_ = json.Unmarshal(data, &inv.deletions) // Without them, other nodes keep their copies and say so.
	}
}

// Witness notes that a claim's every-node PV has gone under the Delete policy.
func (inv *Inventory) Witness(claim types.UID) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if slices.ContainsFunc(inv.deletions, func(d deletion) bool { return d.Claim == claim }) {
		return
	}
	inv.deletions = append(inv.deletions, deletion{claim, time.Now().UTC()})
	if excess := len(inv.deletions) - maxDeletions; excess > 0 {
		inv.deletions = inv.deletions[excess:]
	}
	data, _ := json.Marshal(inv.deletions) // UIDs and times always encode.
	// A full disk must not stop what frees space, and the note holds until a restart.
	_ = inv.writeFile(deletionsFile, data)
}

// Witnessed returns the claims that were lately given to Witness.
func (inv *Inventory) Witnessed() (claims []types.UID) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	for _, d := range inv.deletions {
		if time.Since(d.At) < deletionsLast {
			claims = append(claims, d.Claim)
		}
	}
	return claims
}
