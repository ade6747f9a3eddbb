package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	pollInterval = 25 * time.Millisecond
	// startTimeout is generous because parallel tests may share few cores.
	startTimeout = 2 * time.Minute
)

// inheritedEnv is all that a child gets of our environment. KUBECONFIG above
// all must not pass: it would point a sidecar at the user's own cluster.
var inheritedEnv = []string{"PATH", "HOME", "TMPDIR", "GOCOVERDIR", "GOGC"}

// Command says how to run a [Process].
type Command struct {
	Path string
	Args []string
	// Env holds KEY=value pairs. Of our own environment, the process sees only
	// PATH, HOME, TMPDIR and GOCOVERDIR.
	Env []string
	// LogFile collects both output streams, across restarts.
	LogFile string
}

// Process is a restartable child process that dies with its parent. Its
// methods are safe for concurrent use, and concern the latest run.
type Process struct {
	command Command

	mu     sync.Mutex
	latest *run
}

// run is one life of a Process.
type run struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

// StartProcess starts a process that belongs to no cluster.
func StartProcess(command Command) (*Process, error) {
	first, err := launch(command)
	if err != nil {
		return nil, err
	}
	return &Process{command: command, latest: first}, nil
}

func launch(command Command) (*run, error) {
	log, err := os.OpenFile(command.LogFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }() // The child has its own descriptor.

	cmd := exec.Command(command.Path, command.Args...)
	cmd.Env = environment(command.Env)
	cmd.Stdout, cmd.Stderr = log, log
	// Its own process group keeps Ctrl-C from it, so that we decide the order of shutdown.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}

	r := &run{cmd: cmd, exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// Pdeathsig fires when the thread that forked ends, so keep that thread.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(r.exited)
		started <- cmd.Start()
		_ = cmd.Wait() // The outcome is in cmd.ProcessState.
	}()
	return r, <-started
}

func environment(extra []string) []string {
	env := []string{} // Nil would mean all of ours.
	for _, key := range inheritedEnv {
		if value, ok := os.LookupEnv(key); ok {
			env = append(env, key+"="+value)
		}
	}
	return append(env, extra...)
}

func (r *run) kill() {
	_ = r.cmd.Process.Kill() // It fails only if the process has already gone.
	<-r.exited
}

func (p *Process) current() *run {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.latest
}

// PID returns the process ID, which a restart changes.
func (p *Process) PID() int { return p.current().cmd.Process.Pid }

// Signal sends a signal, and does not wait for its effect.
func (p *Process) Signal(signal os.Signal) error { return p.current().cmd.Process.Signal(signal) }

// Freeze suspends the process, which keeps its sockets open and answers nothing.
func (p *Process) Freeze() error { return p.Signal(syscall.SIGSTOP) }

// Thaw resumes a frozen process.
func (p *Process) Thaw() error { return p.Signal(syscall.SIGCONT) }

// Kill is kill -9. It returns once the process has gone.
func (p *Process) Kill() { p.current().kill() }

// Stop sends SIGTERM and waits for the process to exit, with whatever code. If
// ctx ends first, Stop kills it and returns an error.
func (p *Process) Stop(ctx context.Context) error {
	r := p.current()
	// A frozen process would never see SIGTERM, and one that has gone needs neither signal.
	_ = r.cmd.Process.Signal(syscall.SIGTERM)
	_ = r.cmd.Process.Signal(syscall.SIGCONT)
	select {
	case <-r.exited:
		return nil
	case <-ctx.Done():
		r.kill()
		return fmt.Errorf("%s outlasted SIGTERM and was killed: %w", p.name(), ctx.Err())
	}
}

// Restart runs the command again, first killing the process if it is alive.
func (p *Process) Restart() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.latest.kill()
	next, err := launch(p.command)
	if err == nil {
		p.latest = next
	}
	return err
}

// Exited returns a channel that is closed once the process has ended.
func (p *Process) Exited() <-chan struct{} { return p.current().exited }

// ExitCode says whether the process has ended, and with what code: -1 if a
// signal ended it.
func (p *Process) ExitCode() (code int, exited bool) {
	r := p.current()
	select {
	case <-r.exited:
		return r.cmd.ProcessState.ExitCode(), true
	default:
		return 0, false
	}
}

// Log returns all that the process has written, in all its runs.
func (p *Process) Log() string {
	text, err := os.ReadFile(p.command.LogFile)
	if err != nil {
		return fmt.Sprintf("(no log: %v)", err)
	}
	return string(text)
}

// LogTail returns the last lines of [Process.Log].
func (p *Process) LogTail(lines int) string {
	all := strings.Split(strings.TrimRight(p.Log(), "\n"), "\n")
	return strings.Join(all[max(0, len(all)-lines):], "\n")
}

func (p *Process) name() string { return filepath.Base(p.command.Path) }

// await polls until probe succeeds, and gives up at once if the process exits.
func (p *Process) await(ctx context.Context, probe func(context.Context) error) error {
	var notYet error
	err := wait.PollUntilContextTimeout(ctx, pollInterval, startTimeout, true, func(ctx context.Context) (bool, error) {
		if code, exited := p.ExitCode(); exited {
			return false, fmt.Errorf("exited with code %d", code)
		}
		notYet = probe(ctx)
		return notYet == nil, nil
	})
	if err != nil {
		return fmt.Errorf("wait for %s: %w\n%s", p.name(), errors.Join(err, notYet), p.LogTail(20))
	}
	return nil
}
