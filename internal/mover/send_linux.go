package mover

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/time/rate"
)

const (
	// dialTime covers a receiver that is starting, and a network policy that has yet to admit us.
	dialTime = 30 * time.Second
	// orderPoll is part of the downtime.
	orderPoll = 10 * time.Millisecond
	// A pass that takes less than shortEnough is not worth repeating, nor are more than maxStreak in a row.
	shortEnough = 250 * time.Millisecond
	maxStreak   = 8
	// A sender that has caught up rests for four times as long as its pass took, within these bounds.
	minRest, maxRest = 10 * time.Second, 5 * time.Minute
)

// Send makes live passes until it is ordered to make the last, and returns nil once that has succeeded.
func (c Config) Send(ctx context.Context, log io.Writer) error {
	return c.run(ctx, log, c.send)
}

func (c Config) send(ctx context.Context, config *tls.Config, chunks *chunker, m *meter) error {
	s, err := c.newSender(chunks, m)
	if err != nil {
		return err
	}
	defer s.source.close()
	if s.stream, err = c.dial(ctx, config); err != nil {
		return err
	}
	if s.root, err = learnTarget(s.stream, chunks); err != nil {
		return err
	}
	live := c.untilOrdered(ctx)
	if err := s.follow(live); !errors.Is(err, context.Canceled) {
		return err
	}
	m.enter(Working)
	return s.lastPass(ctx)
}

func (c Config) newSender(chunks *chunker, m *meter) (s *sender, err error) {
	s = &sender{chunks: chunks, reader: &reader{chunks: chunks, meter: m}, meter: m, room: c.Room, maxEntries: maxEntries, readAll: c.ReadAll}
	if c.Bandwidth > 0 {
		s.limiter = rate.NewLimiter(rate.Limit(c.Bandwidth), int(max(chunks.size, c.Bandwidth/10)))
	}
	if s.proof, err = newProof(c.Path); err != nil {
		return nil, err
	}
	s.source, err = openVolume(c.Path, c.Block)
	return s, err
}

// dial returns a stream that lasts until ctx ends.
func (c Config) dial(ctx context.Context, config *tls.Config) (*stream, error) {
	dialing, cancel := context.WithTimeout(ctx, dialTime)
	defer cancel()
	for tick := time.Tick(50 * time.Millisecond); ; <-tick {
		conn, err := new(net.Dialer).DialContext(dialing, "tcp", net.JoinHostPort(c.Address, Port))
		if err != nil && dialing.Err() != nil {
			return nil, fmt.Errorf("reach the receiver; movers must be allowed to talk on TCP port %s: %w", Port, err)
		}
		if err != nil {
			continue
		}
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		raw := batched(conn)
		secured := tls.Client(raw, config)
		return newStream(secured, raw), cut(secured.Handshake())
	}
}

// untilOrdered returns a context that ends with the order for the last pass.
func (c Config) untilOrdered(ctx context.Context) context.Context {
	live, end := context.WithCancel(ctx)
	check := func() {
		if order, _ := os.ReadFile(filepath.Join(c.ControlDir, OrderFile)); string(order) == LastPass {
			end()
		}
	}
	check()
	go func() {
		for tick := time.Tick(orderPoll); live.Err() == nil; <-tick {
			check()
		}
	}()
	return live
}

// follow catches up with the source now and then, until ctx ends or a pass fails.
func (s *sender) follow(ctx context.Context) error {
	var took time.Duration
	for ctx.Err() == nil {
		var err error
		if took, err = s.catchUp(ctx, took); err != nil {
			return err
		}
		s.meter.enter(Ready)
		select {
		case <-ctx.Done():
		case <-time.After(min(max(4*took, minRest), maxRest)):
		}
	}
	return ctx.Err()
}

// catchUp repeats passes until they stop getting shorter. It takes and returns how long the latest took, which is zero before the first.
func (s *sender) catchUp(ctx context.Context, previous time.Duration) (time.Duration, error) {
	for range maxStreak {
		began := time.Now()
		fallBehind := time.AfterFunc(2*previous+time.Second, func() { s.meter.enter(Working) })
		estimate, err := s.livePass(ctx)
		fellBehind := !fallBehind.Stop()
		if err != nil {
			return 0, err
		}
		first, took := previous == 0, time.Since(began)
		shorter := took > shortEnough && took < previous*4/5
		previous = took
		if first {
			continue // It has copied everything, which says nothing of the last.
		}
		s.meter.update(func(status *Status) { status.Estimate = estimate })
		if !fellBehind && !shorter {
			break
		}
	}
	return previous, nil
}
