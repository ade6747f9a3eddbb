package mover

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"time"
)

// Send copies the volume to the receiver, and writes its progress to log.
// shell is the command line that calls Connect for this pass.
func (p Pass) Send(ctx context.Context, shell []string, log io.Writer) error {
	p.meter = &meter{}
	defer p.meter.start(log)()
	before, err := p.survey()
	if err != nil {
		return fmt.Errorf("look through the source: %w", err)
	}
	p.meter.total.Store(before.bytes)
	if p.Room > 0 && before.allocated > p.Room {
		p.meter.excess.Store(before.allocated)
		return fmt.Errorf("the volume holds %d bytes, and the target has room for %d", before.allocated, p.Room)
	}
	rsync := exec.CommandContext(ctx, "rsync", append(p.senderFlags(), "--rsh="+quote(shell), "--", p.rsyncPath(), "receiver:target")...)
	rsync.Env, rsync.Stderr = append(os.Environ(), "LC_ALL=C"), os.Stderr
	output, err := rsync.StdoutPipe()
	if err != nil {
		return err
	}
	if err := rsync.Start(); err != nil {
		return err
	}
	p.meter.follow(output)
	if err := p.verdict(rsync.Wait()); err != nil || !p.Final {
		return err
	}

	// A pod that was deleted by force may still be running.
	after, err := p.survey()
	if err == nil && after.changes != before.changes {
		return errors.New("something wrote to the source during the last pass")
	}
	return err
}

func (p Pass) senderFlags() []string {
	flags := append(p.rsyncFlags(), "--info=progress2", "--no-human-readable", fmt.Sprint("--bwlimit=", p.Bandwidth>>10))
	if p.Block {
		return append(flags, "--copy-devices")
	}
	// ACLs have a flag of their own, and the container runtime labels a volume for each pod.
	return append(flags, "--filter=-x system.*", "--filter=-x security.selinux")
}

// quote joins words as --rsh splits them.
func quote(words []string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = "'" + strings.ReplaceAll(word, "'", "''") + "'"
	}
	return strings.Join(quoted, " ")
}

// dialTimeout lets a receiver that has only just started get ready.
const dialTimeout = 30 * time.Second

// Connect is rsync's remote shell. It greets the receiver with rsync's command, and joins the receiver's rsync to in and out.
func (p Pass) Connect(ctx context.Context, command []string, in io.Reader, out io.Writer) error {
	config, err := p.tlsConfig()
	if err != nil {
		return err
	}
	conn, err := dial(ctx, net.JoinHostPort(p.Address, Port))
	if err != nil {
		return fmt.Errorf("reach the receiver, which a NetworkPolicy may prevent: %w", err)
	}
	secure := tls.Client(conn, config)
	defer secure.Close() //nolint:errcheck // rsync's own protocol says whether all has arrived.
	if err := json.NewEncoder(secure).Encode(command); err != nil {
		return fmt.Errorf("greet the receiver: %w", err)
	}
	go func() { _, _ = pump(secure, in), secure.CloseWrite() }()
	return pump(out, secure)
}

func dial(ctx context.Context, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err == nil {
			return conn, nil
		}
		select {
		case <-ctx.Done():
			return nil, err
		case <-time.After(100 * time.Millisecond):
		}
	}
}
