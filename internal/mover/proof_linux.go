package mover

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A stamp is what a stat tells of whether an entry has changed. Its owner can set the time of modification, but not that of change.
type stamp struct {
	id       fileID
	size     int64
	modified unix.Timespec
	changed  unix.Timespec
}

func stampOf(stat *unix.Stat_t) stamp { return stamp{idOf(stat), stat.Size, stat.Mtim, stat.Ctim} }

// A proof says when an equal stamp shows that an entry has not changed. That takes three things:
//
//   - The file system was flushed before the entry was read. Only then does the next store to a mapped page stamp it.
//   - The stamp was some time old by then. A write stamps before its data lands, and by a coarse clock.
//   - The clock has not been set since, or a stamp could come round again.
type proof struct {
	// stamping says that the file system stamps every write. device is its own, as opposed to one that is mounted beneath it.
	stamping bool
	device   uint64
	margin   time.Duration
	// clockWasSet reports whether that has happened since it was last asked.
	clockWasSet func() bool

	// epoch changes when the clock has been set. It is never zero.
	epoch uint32
	// settled is the time before which a stamp is old enough.
	settled time.Time
}

// stampingFileSystems are ext4, XFS, btrfs and ZFS.
var stampingFileSystems = []uint32{unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, 0x2fc12fc1}

func newProof(path string) (*proof, error) {
	var stat unix.Stat_t
	var fileSystem unix.Statfs_t
	if err := errors.Join(unix.Stat(path, &stat), unix.Statfs(path, &fileSystem)); err != nil {
		return nil, at(path, err)
	}
	clockWasSet, err := watchClock()
	if err != nil {
		return nil, fmt.Errorf("watch the clock: %w", err)
	}
	stamping := kindOf(&stat) == unix.S_IFDIR && slices.Contains(stampingFileSystems, uint32(fileSystem.Type))
	return &proof{stamping: stamping, device: stat.Dev, margin: 3 * time.Second, clockWasSet: clockWasSet, epoch: 1}, nil
}

// watchClock uses a timer that never fires, and that the kernel cancels whenever the clock is set.
func watchClock() (wasSet func() bool, err error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_REALTIME, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return nil, err
	}
	timer := os.NewFile(uintptr(fd), "timer")
	never := &unix.ItimerSpec{Value: unix.NsecToTimespec(math.MaxInt64)}
	err = unix.TimerfdSettime(fd, unix.TFD_TIMER_ABSTIME|unix.TFD_TIMER_CANCEL_ON_SET, never, nil)
	return func() bool {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		if ready > 0 {
			_, _ = timer.Read(make([]byte, 8)) // It fails, and readies the timer for the next time.
		}
		return ready > 0 || err != nil
	}, err
}

// checkClock voids all that has been proved if the clock has been set, and reports whether it did.
func (p *proof) checkClock() (wasSet bool) {
	if !p.clockWasSet() {
		return false
	}
	p.epoch++
	p.settled = time.Time{}
	return true
}

// vouch returns the epoch in which a stamp that has just been noted will prove its entry unchanged, or zero if it never will.
func (p *proof) vouch(s stamp) uint32 {
	if s.id.device == p.device && time.Unix(s.changed.Unix()).Before(p.settled) {
		return p.epoch
	}
	return 0
}

// sectorsWritten returns the kernel's counts of a device's written and discarded sectors, or "" if it keeps none.
func sectorsWritten(device string) string {
	var stat unix.Stat_t
	if unix.Stat(device, &stat) != nil || kindOf(&stat) != unix.S_IFBLK {
		return ""
	}
	dir := fmt.Sprintf("/sys/dev/block/%d:%d/", unix.Major(stat.Rdev), unix.Minor(stat.Rdev))
	counting, err := os.ReadFile(dir + "queue/iostats")
	if err != nil {
		counting, _ = os.ReadFile(dir + "../queue/iostats") // It is a partition.
	}
	counts, _ := os.ReadFile(dir + "stat")
	const written, discarded = 6, 13
	fields := strings.Fields(string(counts))
	if strings.TrimSpace(string(counting)) != "1" || len(fields) <= discarded {
		return ""
	}
	return fields[written] + " " + fields[discarded]
}
