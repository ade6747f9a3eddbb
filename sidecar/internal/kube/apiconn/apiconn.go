// Package apiconn is a process's one connection to the API server, and what its traffic shows.
package apiconn

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"
	"k8s.io/klog/v2"
)

// A Connection is the transport that all of a process's clients share.
type Connection struct {
	Clock
	// Forbidden receives a value after a request has been forbidden.
	Forbidden chan struct{}

	transport http.RoundTripper
	dialer    *connrotation.Dialer
}

// New returns a connection to the API server that config names. It dials when it is first used.
func New(config *rest.Config) (_ *Connection, err error) {
	config = rest.CopyConfig(config)
	if config.Dial == nil {
		config.Dial = (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	}
	c := &Connection{Forbidden: make(chan struct{}, 1), dialer: connrotation.NewDialer(config.Dial)}
	config.Dial = c.dialer.DialContext
	c.transport, err = rest.TransportFor(config)
	return c, err
}

// RoundTrip implements http.RoundTripper.
func (c *Connection) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if date, err := http.ParseTime(response.Header.Get("Date")); err == nil {
		c.ahead.Store(int64(time.Until(date)))
	}
	if response.StatusCode == http.StatusForbidden {
		select {
		case c.Forbidden <- struct{}{}:
		default:
		}
	}
	return response, nil
}

// Reconnecting returns a transport that drops the whole connection when one of its requests times out, as kubelet
// does for its heartbeat. The server behind it may have gone silent, and the next dial can reach another.
func (c *Connection) Reconnecting() http.RoundTripper { return reconnecting{c} }

type reconnecting struct{ *Connection }

func (r reconnecting) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := r.Connection.RoundTrip(request)
	if err != nil && errors.Is(request.Context().Err(), context.DeadlineExceeded) {
		klog.FromContext(request.Context()).Info("The API server did not answer in time; reconnecting")
		r.dialer.CloseAll()
	}
	return response, err
}

// A Clock is the API server's, as its replies show it. The zero value takes it to agree with ours.
type Clock struct{ ahead atomic.Int64 }

// Age returns bounds on how long ago the API server took a write, given the time that it noted and the time
// that the writer did. Either pair of clocks may be wrong, so the bounds hold if only one of them is right.
func (c *Clock) Age(noted, stamped time.Time) (least, most time.Duration) {
	byServer := time.Now().Add(time.Duration(c.ahead.Load())).Sub(noted)
	byWriter := time.Since(stamped)
	if noted.IsZero() {
		return 0, byServer
	}
	// The server's times are in whole seconds.
	return max(min(byServer-time.Second, byWriter), 0), max(byServer+time.Second, byWriter)
}

// LeastAge returns the lower of Age's bounds.
func (c *Clock) LeastAge(noted, stamped time.Time) time.Duration {
	least, _ := c.Age(noted, stamped)
	return least
}
