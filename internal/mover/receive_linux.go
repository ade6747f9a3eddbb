package mover

import (
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"net"
	"time"
)

// handshakeTime is how long a stranger may hold a connection.
const handshakeTime = 10 * time.Second

// Receive serves one sender, and returns nil once the last pass has succeeded.
func (c Config) Receive(ctx context.Context, log io.Writer) error {
	return c.run(ctx, log, c.receive)
}

func (c Config) receive(ctx context.Context, config *tls.Config, chunks *chunker, m *meter) error {
	listener, err := net.Listen("tcp", net.JoinHostPort(c.Address, Port))
	if err != nil {
		return err
	}
	defer listener.Close() //nolint:errcheck // Nothing is written to it.
	t, err := openTarget(ctx, c, chunks, m)
	if err != nil {
		return err
	}
	defer t.close()
	m.enter(Ready)
	select {
	case s := <-accept(ctx, listener, config):
		return t.serve(s)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// accept yields the first connection that shows the move's key. It lasts until ctx ends.
func accept(ctx context.Context, listener net.Listener, config *tls.Config) <-chan *stream {
	accepted := make(chan *stream, 1)
	greet := func(conn net.Conn) {
		greeting, cancel := context.WithTimeout(ctx, handshakeTime)
		defer cancel()
		raw := batched(conn)
		secured := tls.Server(raw, config)
		if err := secured.HandshakeContext(greeting); err != nil {
			_ = conn.Close() // It is a stranger's.
			return
		}
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		_ = listener.Close() // Others may try no more.
		select {
		case accepted <- newStream(secured, raw):
		default:
		}
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go greet(conn)
		}
	}()
	return accepted
}

// serve returns nil once the sender has finished, with the digest that the target had when it was last flushed.
func (t *target) serve(s *stream) error {
	if err := t.list(s); err != nil {
		return err
	}
	var verified []byte
	for {
		m, err := s.receive()
		if err != nil {
			return err
		}
		t.meter.work.Add(1)
		switch m.verb {
		case verify:
			if verified, err = t.verify(); err != nil {
				return err
			}
			err = s.sendNow(message{verb: hasDigest, data: verified})
		case finish:
			if verified == nil || !bytes.Equal(verified, m.data) {
				return errDiffers
			}
			return s.sendNow(message{verb: finish})
		default:
			verified = nil
			err = at(m.path, t.apply(m))
		}
		if err != nil {
			return err
		}
	}
}
