package mover

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// greetTimeout is how long a connection has to prove that it is the sender's.
const greetTimeout = 10 * time.Second

// Receive waits for the sender, and returns once its copy is on the disk. It writes its progress to log.
func (p Pass) Receive(ctx context.Context, log io.Writer) error {
	p.meter = &meter{}
	defer p.meter.start(log)()
	config, err := p.tlsConfig()
	if err != nil {
		return err
	}
	listener, err := tls.Listen("tcp", net.JoinHostPort(p.Address, Port), config)
	if err != nil {
		return err
	}
	from, err := awaitSender(ctx, listener)
	if err != nil {
		return err
	}
	defer from.conn.Close() //nolint:errcheck // The sender waits for this, so it comes after the sync.

	if err := p.unlinkTwins(); err != nil {
		return fmt.Errorf("prepare the target: %w", err)
	}
	// No flag comes from the other end: with --sender, rsync would hand the volume's files out.
	args := slices.Concat([]string{"--server", "-e" + from.features}, p.rsyncFlags(), []string{".", p.rsyncPath()})
	rsync := exec.CommandContext(ctx, "rsync", args...)
	rsync.Stderr = os.Stderr
	if err := p.verdict(serve(rsync, from)); err != nil {
		return err
	}
	return p.sync()
}

// A sender is a connection that has shown the move's key.
type sender struct {
	conn   net.Conn
	stream io.Reader
	// features are those of the protocol that its rsync has.
	features string
}

// awaitSender closes the listener. Strangers are dropped, and cannot hold the sender up.
func awaitSender(ctx context.Context, listener net.Listener) (sender, error) {
	defer listener.Close() //nolint:errcheck // Nothing is lost with it.
	greeted := make(chan sender, 1)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				if from, err := greet(conn); err == nil {
					greeted <- from
				} else {
					_ = conn.Close()
				}
			}()
		}
	}()
	select {
	case from := <-greeted:
		return from, nil
	case <-ctx.Done():
		return sender{}, ctx.Err()
	}
}

// pushCommand matches how a sending rsync starts its server. Its short flags end in the features, as in "-logDtpre.LsfxCIvu".
var pushCommand = regexp.MustCompile(`^rsync --server -[A-Za-z]*e(\.[A-Za-z]*) `)

func greet(conn net.Conn) (sender, error) {
	stream := bufio.NewReader(conn)
	from := sender{conn: conn, stream: stream}
	if err := conn.SetDeadline(time.Now().Add(greetTimeout)); err != nil {
		return from, err
	}
	line, err := stream.ReadSlice('\n')
	if err != nil {
		return from, err
	}
	var command []string
	if err := json.Unmarshal(line, &command); err != nil {
		return from, err
	}
	match := pushCommand.FindStringSubmatch(strings.Join(command, " "))
	if match == nil {
		return from, errors.New("the greeting is not the command of an rsync that sends")
	}
	from.features = match[1]
	return from, conn.SetDeadline(time.Time{})
}

// serve runs rsync on the sender's stream, over a socket pair as rsync itself would.
func serve(rsync *exec.Cmd, from sender) error {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	unix.CloseOnExec(ends[0])
	ours, theirs := os.NewFile(uintptr(ends[0]), "ours"), os.NewFile(uintptr(ends[1]), "rsync's")
	defer ours.Close() //nolint:errcheck // rsync has ended.
	rsync.Stdin, rsync.Stdout = theirs, theirs
	if err := errors.Join(rsync.Start(), theirs.Close()); err != nil {
		return err
	}
	go func() { _, _ = pump(ours, from.stream), unix.Shutdown(ends[0], unix.SHUT_WR) }()
	if err := pump(from.conn, ours); err != nil {
		_ = unix.Shutdown(ends[0], unix.SHUT_RDWR) // So that rsync does not wait for a reader.
	}
	return rsync.Wait()
}

// sync flushes the target's whole file system, or its device.
func (p Pass) sync() error {
	target, err := os.Open(p.Path)
	if err != nil {
		return err
	}
	if p.Block {
		return errors.Join(target.Sync(), target.Close())
	}
	return errors.Join(os.NewSyscallError("syncfs", unix.Syncfs(int(target.Fd()))), target.Close())
}
