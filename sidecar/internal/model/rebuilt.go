package model

import (
	"crypto/sha256"
	"encoding/base64"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// Rebuilt is what a node says while its state directory is older than its Node.
type Rebuilt struct {
	// Pod is the sidecar's own. The other pods of its DaemonSet are the nodes that may have volumes too.
	Pod string `json:"pod,omitempty"`
	// Volumes are those that claims may come for, and that have no PV yet.
	Volumes []Hint `json:"volumes,omitempty"`
}

// Hints returns the volumes that claims may come for.
func (r Report) Hints() []Hint {
	if r.Rebuilt == nil {
		return nil
	}
	return r.Rebuilt.Volumes
}

// A Hint stands for a remembered volume in a heartbeat, which must have room for thousands.
// It is a digest of its claim's key, one of its PV's UID, and a mark if that PV was Released.
type Hint string

const (
	digestBytes  = 6
	digestLength = digestBytes / 3 * 4
	releasedMark = "!"
)

// Digest returns what a Hint has of a claim's key or a PV's UID.
func Digest[T ~string](text T) string {
	sum := sha256.Sum256([]byte(text))
	return base64.RawURLEncoding.EncodeToString(sum[:digestBytes])
}

// HintOf returns the hint for a volume.
func HintOf(claim string, pv types.UID, released bool) Hint {
	hint := Hint(Digest(claim) + Digest(pv))
	if released {
		hint += releasedMark
	}
	return hint
}

// Claim returns the digest of the claim's key.
func (h Hint) Claim() string { return string(h[:min(len(h), digestLength)]) }

// IsOf reports whether the hint was made from this very PV.
func (h Hint) IsOf(pv types.UID) bool { return strings.HasPrefix(string(h), h.Claim()+Digest(pv)) }

// Released reports whether the volume's claim had been deleted.
func (h Hint) Released() bool { return strings.HasSuffix(string(h), releasedMark) }
