package mover

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// A verb says what a message is. Each comment names the fields that it uses, besides the path.
type verb uint8

// The sender's verbs.
const (
	// remove deletes an entry, with all that is beneath it.
	remove verb = iota + 1
	// create makes an empty entry. data: its metadata.
	create
	// link gives an entry another name. data: the path that it has.
	link
	// resize sets a file's size. length.
	resize
	// write stores one chunk. offset, sum, data.
	write
	// punch makes holes of whole chunks. offset, length.
	punch
	// describe sets an entry's metadata. data.
	describe
	// verify has the target flushed, and is answered by hasDigest.
	verify
	// finish says that the source has not changed. data: its digest. It is answered in kind.
	finish
)

// The receiver's verbs. It begins by listing what it has, up to hasNoMore.
const (
	hasDirectory verb = iota + 64
	// hasFile: length.
	hasFile
	// hasChunk is about the file before it. offset, sum.
	hasChunk
	hasNoMore
	// hasDigest: data.
	hasDigest
)

// A message is about the entry at a path, which is "." for the volume itself.
type message struct {
	verb           verb
	path           string
	offset, length int64
	sum            sum
	data           []byte
}

// headerSize covers the verb, the offset, the length, the sum, and the sizes of the path and the data.
const headerSize = 1 + 8 + 8 + 16 + 2 + 4

var (
	errCut       = errors.New("the connection to the other mover was lost")
	errMalformed = errors.New("the other mover sent a malformed message")
)

// A stream carries messages. Only one goroutine may use it.
type stream struct {
	in  *bufio.Reader
	out *bufio.Writer
	// beneath holds what out has been turned into by TLS.
	beneath interface{ Flush() error }
	// sent counts messages.
	sent   int
	header [headerSize]byte
	body   []byte
}

func newStream(conn io.ReadWriter, beneath interface{ Flush() error }) *stream {
	const recordSize = 16 << 10
	return &stream{in: bufio.NewReaderSize(conn, recordSize), out: bufio.NewWriterSize(conn, recordSize), beneath: beneath}
}

func (s *stream) send(m message) error {
	s.sent++
	header := append(s.header[:0], byte(m.verb))
	header = binary.BigEndian.AppendUint64(header, uint64(m.offset))
	header = binary.BigEndian.AppendUint64(header, uint64(m.length))
	header = append(header, m.sum[:]...)
	header = binary.BigEndian.AppendUint16(header, uint16(len(m.path)))
	header = binary.BigEndian.AppendUint32(header, uint32(len(m.data)))
	// The writer keeps its first error, so the last write reports any.
	_, _ = s.out.Write(header)
	_, _ = s.out.WriteString(m.path)
	_, err := s.out.Write(m.data)
	return cut(err)
}

// sendNow sends a message that the other end waits for.
func (s *stream) sendNow(m message) error {
	if err := s.send(m); err != nil {
		return err
	}
	if err := s.out.Flush(); err != nil {
		return cut(err)
	}
	return cut(s.beneath.Flush())
}

// receive returns the next message, whose data lasts until the one after.
func (s *stream) receive() (message, error) {
	header := s.header[:]
	if _, err := io.ReadFull(s.in, header); err != nil {
		return message{}, cut(err)
	}
	m := message{
		verb:   verb(header[0]),
		offset: int64(binary.BigEndian.Uint64(header[1:])),
		length: int64(binary.BigEndian.Uint64(header[9:])),
		sum:    sum(header[17:33]),
	}
	pathSize, dataSize := int(binary.BigEndian.Uint16(header[33:])), int(binary.BigEndian.Uint32(header[35:]))
	if m.offset < 0 || m.length < 0 || pathSize > maxPath || dataSize > maxChunk {
		return message{}, errMalformed
	}
	s.body = slices.Grow(s.body[:0], pathSize+dataSize)[:pathSize+dataSize]
	if _, err := io.ReadFull(s.in, s.body); err != nil {
		return message{}, cut(err)
	}
	m.path, m.data = string(s.body[:pathSize]), s.body[pathSize:]
	if pathSize > 0 && !isPlain(m.path) {
		return message{}, fmt.Errorf("%w: it names the path %.200q", errMalformed, m.path)
	}
	return m, nil
}

// await returns the data of the next message, which must have a verb.
func (s *stream) await(want verb) ([]byte, error) {
	m, err := s.receive()
	if err == nil && m.verb != want {
		return nil, errMalformed
	}
	return m.data, err
}

// isPlain reports whether a path is relative, and goes only downwards.
func isPlain(p string) bool {
	return filepath.IsLocal(p) && path.Clean(p) == p && !strings.Contains(p, "\x00")
}

func cut(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", errCut, err)
}

// A batchedConn saves TLS a system call for each of its records.
type batchedConn struct {
	net.Conn
	in  *bufio.Reader
	out *bufio.Writer
}

func batched(conn net.Conn) batchedConn {
	const size = 256 << 10
	return batchedConn{conn, bufio.NewReaderSize(conn, size), bufio.NewWriterSize(conn, size)}
}

func (c batchedConn) Write(p []byte) (int, error) { return c.out.Write(p) }

func (c batchedConn) Flush() error { return c.out.Flush() }

// Read first sends what has been written, since the other end may be waiting for that.
func (c batchedConn) Read(p []byte) (int, error) {
	if err := c.Flush(); err != nil {
		return 0, err
	}
	return c.in.Read(p)
}
