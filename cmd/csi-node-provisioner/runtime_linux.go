package main

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// relaxTimers lets the kernel wake any thread a little late. While a goroutine waits for
// the disk, Go's monitor thread otherwise wakes every 20µs, which is an eighth of a claim's CPU.
func relaxTimers() {
	const slack = time.Millisecond
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(slack), 0) // A build with cgo does without.
}
