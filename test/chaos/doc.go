// Package chaos runs real sidecars and drivers on a real control plane under
// random faults, and checks that no volume is leaked or lost.
//
//	go test ./test/chaos -count=1 -v # a short run
//	go test ./test/chaos -count=1 -v -seed 0 -seeds 20 -faults 100 -parallel 5 -timeout 30m
//	go test ./test/chaos -count=1 -no-journal -patience 20s # must fail
//
// A seed fixes the dice but not the timing of the processes, so a failure may
// take several runs to repeat. A failed run keeps its logs.
package chaos
