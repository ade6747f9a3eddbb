// Package copybench measures the movers alone, over loopback and on the disk of TMPDIR, beside a plain
// rsync daemon and the movers of the release that used rsync. It needs rsync, openssl, 30 GiB, and root for its loop devices.
// make bench-move runs it.
package copybench
