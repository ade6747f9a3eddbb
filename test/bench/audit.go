package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"
)

const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- level: Metadata
  users: ["system:serviceaccount:` + namespace + `:` + account + `"]
  verbs: [create, update, patch, delete, deletecollection]
`

// drainTime outlasts the pauses before a sidecar's held events and its last capacity update.
const drainTime = 7 * time.Second

// writtenResources are those that a breakdown of writes names.
var writtenResources = []string{"persistentvolumeclaims", "persistentvolumes", "events", "csistoragecapacities", "leases", "other"}

// An auditLog reads the API server's record of the sidecars' writes.
type auditLog struct {
	dir  string
	read int // Bytes.
}

type write struct {
	ObjectRef      struct{ Resource string }
	ResponseStatus struct{ Code int }
}

func (w write) resource() string {
	if slices.Contains(writtenResources, w.ObjectRef.Resource) {
		return w.ObjectRef.Resource
	}
	return "other"
}

func (w write) refused() bool { return w.ResponseStatus.Code >= http.StatusBadRequest }

func (a *auditLog) path() string { return filepath.Join(a.dir, "audit.log") }

// configure writes the policy, and returns the API server's flags.
func (a *auditLog) configure() ([]string, error) {
	policy := filepath.Join(a.dir, "audit-policy.yaml")
	flags := []string{"--audit-policy-file=" + policy, "--audit-log-path=" + a.path(), "--audit-log-maxsize=100000"}
	return flags, os.WriteFile(policy, []byte(auditPolicy), 0o644)
}

// next returns the writes since the last call.
func (a *auditLog) next() ([]write, error) {
	log, err := os.ReadFile(a.path())
	if err != nil {
		return nil, err
	}
	var writes []write
	for line := range bytes.Lines(log[a.read:]) {
		if !bytes.HasSuffix(line, []byte("\n")) {
			break // It is still being written.
		}
		var w write
		if err := json.Unmarshal(line, &w); err != nil {
			return nil, fmt.Errorf("parse the audit log: %w", err)
		}
		writes, a.read = append(writes, w), a.read+len(line)
	}
	return writes, nil
}

// drainWrites returns the writes since the last call, once only heartbeats go on.
func (r *rig) drainWrites(ctx context.Context) ([]write, error) {
	var all []write
	last := time.Now()
	err := r.await(ctx, "the sidecars to stop writing", 5*pollInterval, func(context.Context) (bool, error) {
		writes, err := r.audit.next()
		all = append(all, writes...)
		if slices.ContainsFunc(writes, func(w write) bool { return w.resource() != "leases" }) {
			last = time.Now()
		}
		return time.Since(last) > drainTime, err
	})
	return all, err
}
