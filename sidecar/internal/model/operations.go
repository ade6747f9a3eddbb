package model

// Operations is a set of things that a bound claim can need from its volume's node, and that
// a node can serve. The coordinator routes a bound claim to its node if the two sets overlap.
// Heartbeats carry it as a number, so a bit never changes its meaning.
type Operations uint

// Resize is needed by a claim that asks for more than it has.
const Resize Operations = 1 << iota

// Overlaps reports whether the sets have an operation in common.
func (o Operations) Overlaps(other Operations) bool { return o&other != 0 }
