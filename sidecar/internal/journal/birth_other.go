//go:build !linux

package journal

// Sidecars run only on Linux. Elsewhere the binary is a command-line tool.
func birthTime(string) int64 { return 0 }
