package csiclient

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// An Outcome names the result of a call by what the caller may conclude.
type Outcome int

const (
	// Done means that the call succeeded.
	Done Outcome = iota
	// InDoubt means that the driver may have done the work, or may still be at
	// it. Only repeating the same call on the same node will tell.
	InDoubt
	// NoRoom means that the node lacks the space.
	NoRoom
	// Missing means that something the request names does not exist here.
	Missing
	// Invalid means that this request cannot succeed as it stands.
	Invalid
	// Failed means that this call has ended without success. It says nothing
	// about earlier calls that are in doubt.
	Failed
)

// OutcomeOf classifies the error of a call.
func OutcomeOf(err error) Outcome {
	s, fromRPC := status.FromError(err)
	if !fromRPC {
		return InDoubt
	}
	switch s.Code() {
	case codes.OK:
		return Done
	case codes.Aborted, codes.Canceled, codes.DeadlineExceeded, codes.Unavailable:
		return InDoubt
	case codes.ResourceExhausted:
		return NoRoom
	case codes.NotFound:
		return Missing
	case codes.InvalidArgument, codes.OutOfRange, codes.Unimplemented:
		return Invalid
	default:
		return Failed
	}
}

// A Symptom is what a failed call suggests about its cause. It is only a hint:
// many drivers use one code for a full disk, a broken one and a bad request.
type Symptom int

const (
	// Unexplained failures may be the fault of the node or of the request.
	Unexplained Symptom = iota
	// Slow calls timed out, or met an earlier call that is still running.
	Slow
	// WrongSize means that the size is beyond the driver's limits, or its free space.
	WrongSize
	// BadRequest means that the driver objects to the request, its secret or its source.
	BadRequest
)

// SymptomOf classifies the error of a call.
func SymptomOf(err error) Symptom {
	switch status.Code(err) {
	case codes.DeadlineExceeded, codes.Aborted, codes.Canceled:
		return Slow
	case codes.OutOfRange, codes.ResourceExhausted:
		return WrongSize
	case codes.InvalidArgument, codes.Unimplemented, codes.NotFound, codes.AlreadyExists, codes.PermissionDenied, codes.Unauthenticated:
		return BadRequest
	default:
		return Unexplained
	}
}

func unimplemented(err error) bool { return status.Code(err) == codes.Unimplemented }

// Describe returns the name of the code of a call's error, such as "InvalidArgument", and the driver's message.
func Describe(err error) (code, message string) {
	s := status.Convert(err)
	return s.Code().String(), s.Message()
}

// InvalidArgument reports whether the driver objects to a request's parameters as such.
func InvalidArgument(err error) bool { return status.Code(err) == codes.InvalidArgument }

// AlreadyExists reports whether the driver has a volume of the name, and takes it for another than the one asked for.
func AlreadyExists(err error) bool { return status.Code(err) == codes.AlreadyExists }
