package v1alpha1

// A Phase says how far a move has come. Objects and annotations hold it, so no value may change.
type Phase string

// Queued is the phase of a move that waits for its turn.
const Queued Phase = "Queued"

// The phases of a move that is under way, in their order. The write of Switching is the commit.
// From any phase before it, a move can go to Reverting.
const (
	Preparing Phase = "Preparing"
	Copying   Phase = "Copying"
	Evicting  Phase = "Evicting"
	Fencing   Phase = "Fencing"
	Syncing   Phase = "Syncing"
	Switching Phase = "Switching"
	Retiring  Phase = "Retiring"
	Reverting Phase = "Reverting"
)

// The ends of a move. One that is Refused never began.
const (
	Done     Phase = "Done"
	Failed   Phase = "Failed"
	Canceled Phase = "Canceled"
	Refused  Phase = "Refused"
)

// Waiting reports whether the move is yet to begin.
func (p Phase) Waiting() bool { return p == "" || p == Queued }

// UnderWay reports whether the move has begun and not ended.
func (p Phase) UnderWay() bool { return !p.Waiting() && !p.Ended() }

// Committed reports whether a move that is under way can only be finished.
func (p Phase) Committed() bool { return p == Switching || p == Retiring }

// Ended reports whether nothing more will happen.
func (p Phase) Ended() bool { return p == Done || p == Failed || p == Canceled || p == Refused }
