package driver

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Fault makes calls misbehave. When it strikes it runs Reached, waits for Hold
// and returns Code; if Code is OK, the call goes on and Edit sees its reply.
type Fault struct {
	// Match limits the fault to some requests. Calls to it never overlap.
	Match func(request any) bool
	// Times is how often the fault strikes. Zero means until it is removed.
	Times int
	// AfterEffect strikes once the work is done, rather than before. With a
	// Code, that is a lost reply.
	AfterEffect bool

	// Reached is told of each strike, on the call's goroutine.
	Reached func(request any)
	// Hold blocks the call until it is closed. Held before its work, a call is
	// a slow operation: others on its volume are Aborted, and once released it
	// does the work even if its caller has left.
	Hold <-chan struct{}
	// Delay makes the call take that much longer.
	Delay time.Duration
	// UntilDeadline ends the hold when the caller gives up, and abandons the
	// call. It needs no Hold.
	UntilDeadline bool
	// Code is the error to return.
	Code codes.Code
	// Edit tampers with a successful reply, such as a *csi.CreateVolumeResponse.
	Edit func(reply any)
}

// Inject applies a fault to a CSI method, such as "CreateVolume", until remove
// is called. A call suffers only the oldest fault that matches it. Inject
// panics if CSI has no such method.
func (d *Driver) Inject(method string, fault Fault) (remove func()) {
	methods := slices.Concat(csi.Identity_ServiceDesc.Methods, csi.Controller_ServiceDesc.Methods, csi.Node_ServiceDesc.Methods)
	if !slices.ContainsFunc(methods, func(m grpc.MethodDesc) bool { return m.MethodName == method }) {
		panic(fmt.Sprintf("driver: %q is not a CSI method", method))
	}
	return d.faults.add(&injected{Fault: fault, method: method})
}

type injected struct {
	Fault
	method  string
	strikes int
}

type faultList struct {
	mu     sync.Mutex
	faults []*injected
}

func (l *faultList) add(fault *injected) (remove func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.faults = append(l.faults, fault)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.faults = slices.DeleteFunc(l.faults, func(f *injected) bool { return f == fault })
	}
}

// take returns the fault that strikes a call, or else the harmless zero Fault.
func (l *faultList) take(method string, request any) strike {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, f := range l.faults {
		spent := f.Times > 0 && f.strikes >= f.Times
		if f.method == method && !spent && (f.Match == nil || f.Match(request)) {
			f.strikes++
			return strike{Fault: f.Fault, request: request}
		}
	}
	return strike{}
}

// strike is one fault hitting one call.
type strike struct {
	Fault
	request any
}

func (s strike) around(ctx context.Context, stopping <-chan struct{}, work func() (any, error)) (any, error) {
	if !s.AfterEffect {
		if err := s.hit(ctx, stopping); err != nil {
			return nil, err
		}
	}
	reply, err := work()
	if s.AfterEffect {
		if err := s.hit(ctx, stopping); err != nil {
			return nil, err
		}
	}
	if err == nil && s.Edit != nil {
		s.Edit(reply)
	}
	return reply, err
}

func (s strike) hit(ctx context.Context, stopping <-chan struct{}) error {
	if s.Reached != nil {
		s.Reached(s.request)
	}
	var callerLeft <-chan struct{}
	if s.UntilDeadline {
		callerLeft = ctx.Done()
	}
	var delayed <-chan time.Time
	if s.Delay > 0 {
		delayed = time.After(s.Delay)
	}
	if s.Hold != nil || s.UntilDeadline || s.Delay > 0 {
		select {
		case <-delayed:
		case <-s.Hold:
		case <-callerLeft:
			return status.FromContextError(ctx.Err()).Err()
		case <-stopping:
			return status.Error(codes.Unavailable, "the driver is stopping")
		}
	}
	return status.Error(s.Code, "injected fault") // Nil for OK.
}
