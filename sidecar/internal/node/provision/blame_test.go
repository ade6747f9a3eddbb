package provision

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
)

func TestOnlyTheNodesOwnFailuresWithdrawIt(t *testing.T) {
	const grace = 30 * time.Second
	answer := func(code codes.Code) error { return fmt.Errorf("%w: %w", journal.ErrCleanup, status.Error(code, "no")) }
	broken, slow := answer(codes.Internal), answer(codes.DeadlineExceeded)
	for name, c := range map[string]struct {
		failure
		want remedy
	}{
		"within the grace":           {failure{err: broken, lasted: grace - 1}, wait},
		"beyond the grace":           {failure{err: broken, lasted: grace}, backOff},
		"a crash":                    {failure{err: answer(codes.Unavailable), lasted: grace}, backOff},
		"an invalid request":         {failure{err: answer(codes.InvalidArgument), lasted: time.Hour}, retry},
		"a wrong secret":             {failure{err: answer(codes.Unauthenticated), lasted: time.Hour}, retry},
		"a size that it never takes": {failure{err: answer(codes.OutOfRange), lasted: time.Hour}, retry},
		"not the driver's error":     {failure{err: errors.New("read secret"), lasted: time.Hour}, retry},
		"a clone":                    {failure{err: broken, lasted: time.Hour, filled: true}, retry},
		"a slow create":              {failure{err: slow, lasted: 9 * grace}, wait},
		"a create that hangs":        {failure{err: slow, lasted: 10 * grace}, backOff},
		"slow on another node too":   {failure{err: slow, lasted: time.Hour, failedOn: []string{"b"}}, retry},
		"other claims are made":      {failure{err: broken, lasted: grace, classWorks: true}, reschedule},
		"and it has come back":       {failure{err: broken, lasted: grace, classWorks: true, failedOn: []string{"a"}}, retry},
		"it failed elsewhere":        {failure{err: broken, lasted: grace, failedOn: []string{"b"}}, brieflyBackOff},
		"it failed everywhere":       {failure{err: broken, lasted: grace, failedOn: []string{"a", "b"}}, retry},
		"it failed only here":        {failure{err: broken, lasted: grace, failedOn: []string{"a"}}, backOff},
		"the node is backing off":    {failure{err: broken, backingOff: true}, reschedule},
	} {
		if c.node = "a"; c.remedy(grace) != c.want {
			t.Errorf("%s: got remedy %d, want %d", name, c.remedy(grace), c.want)
		}
	}
}

func TestAClassThatNeverWorkedHereIsWithdrawnAlone(t *testing.T) {
	for evidence, want := range map[classEvidence]bool{
		{steerable: true}:                                  false,
		{others: true, steerable: true}:                    true,
		{others: true}:                                     false,
		{others: true, othersHaveVolumes: true}:            true,
		{others: true, steerable: true, hasVolumes: true}:  false,
		{others: true, hasVolumes: true, othersWork: true}: true,
	} {
		if evidence.blamesClass() != want {
			t.Errorf("%+v: want %t", evidence, want)
		}
	}
}
