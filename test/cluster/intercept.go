package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Matcher picks the requests to intercept.
type Matcher func(*http.Request) bool

// Handler answers an intercepted request. forward leads to the API server.
type Handler func(w http.ResponseWriter, r *http.Request, forward http.Handler)

type intercept struct {
	match  Matcher
	handle Handler
}

// Intercept hands matching requests to handler, until remove is called. The
// oldest intercept that matches gets the request.
func (p *Proxy) Intercept(match Matcher, handler Handler) (remove func()) {
	return addTo(&p.mu, &p.intercepts, &intercept{match: match, handle: handler})
}

func (p *Proxy) handlerFor(r *http.Request) Handler {
	p.mu.Lock()
	intercepts := slices.Clone(p.intercepts)
	p.mu.Unlock()
	for _, i := range intercepts {
		if i.match(r) {
			return i.handle
		}
	}
	return func(w http.ResponseWriter, r *http.Request, forward http.Handler) { forward.ServeHTTP(w, r) }
}

// Writes matches the writes to a resource, such as "persistentvolumes", and to
// its subresources: those with one of the HTTP methods, or all if none is given.
func Writes(resource string, methods ...string) Matcher {
	return func(r *http.Request) bool {
		return r.Method != http.MethodGet && resourceOf(r) == resource &&
			(len(methods) == 0 || slices.Contains(methods, r.Method))
	}
}

// First matches only the first n requests that m matches.
func (m Matcher) First(n int) Matcher {
	var seen atomic.Int64
	return func(r *http.Request) bool { return m(r) && seen.Add(1) <= int64(n) }
}

// Conflict is a [Handler] that answers 409, as if another writer had won.
func Conflict(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
	writeFailure(w, http.StatusConflict, metav1.StatusReasonConflict)
}

// Forbid is a [Handler] that answers 403, as a policy or a quota would.
func Forbid(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
	writeFailure(w, http.StatusForbidden, metav1.StatusReasonForbidden)
}

// Hang keeps a request waiting until release is closed, and then forwards it.
// If the client gives up first, as it must with a nil channel, it is dropped.
func Hang(release <-chan struct{}) Handler {
	return func(w http.ResponseWriter, r *http.Request, forward http.Handler) {
		select {
		case <-release:
			forward.ServeHTTP(w, r)
		case <-r.Context().Done():
		}
	}
}

// FailNowDeliverLate returns a handler that answers 504 but keeps the request,
// like a write that times out and commits afterwards. deliver sends the kept
// requests on, in order, and returns the API server's status for each.
func FailNowDeliverLate() (handler Handler, deliver func() []int) {
	late := &lateRequests{}
	return late.keep, late.deliver
}

type lateRequests struct {
	mu    sync.Mutex
	sends []func(http.ResponseWriter)
}

func (l *lateRequests) keep(w http.ResponseWriter, r *http.Request, forward http.Handler) {
	if body, err := io.ReadAll(r.Body); err == nil {
		kept := r.Clone(context.Background())
		kept.Body = io.NopCloser(bytes.NewReader(body))
		l.mu.Lock()
		l.sends = append(l.sends, func(w http.ResponseWriter) { forward.ServeHTTP(w, kept) })
		l.mu.Unlock()
	}
	writeFailure(w, http.StatusGatewayTimeout, metav1.StatusReasonTimeout)
}

func (l *lateRequests) deliver() []int {
	l.mu.Lock()
	defer l.mu.Unlock()
	var statuses []int
	for _, send := range l.sends {
		answer := httptest.NewRecorder()
		send(answer)
		statuses = append(statuses, answer.Code)
	}
	l.sends = nil
	return statuses
}

func writeFailure(w http.ResponseWriter, code int, reason metav1.StatusReason) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(metav1.Status{ // The client may have left.
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"},
		Status:   metav1.StatusFailure,
		Code:     int32(code),
		Reason:   reason,
		Message:  "the test proxy injected a " + string(reason),
	})
}

// resourceOf returns the plural in a request's path, if there is one.
func resourceOf(r *http.Request) string {
	parts := strings.Split(strings.Trim(r.URL.Path, "/"), "/")
	switch {
	case parts[0] == "api" && len(parts) > 2: // api/VERSION/...
		parts = parts[2:]
	case parts[0] == "apis" && len(parts) > 3: // apis/GROUP/VERSION/...
		parts = parts[3:]
	default:
		return ""
	}
	if parts[0] == "namespaces" && len(parts) > 2 {
		return parts[2]
	}
	return parts[0]
}
